// The matrices of cooperative.glsl, for a device that has no matrix units but an instruction for two
// float16 products and a float32 sum. With EMULATED it needs no feature at all, which lets the
// tests run any card's shapes.
//
// Here LANES invocations count as a subgroup. They lie eight abreast, and each has every eighth
// column and every DOWN-th row of the sums.

#ifdef EMULATED
float add_dot(uint a, uint b, float sum) {
    vec4 values = uintBitsToFloat(widen(uvec2(a, b), FACTOR_TYPE));
    return sum + dot(values.xy, values.zw);
}
#else
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_spirv_intrinsics : require

spirv_instruction(extensions = ["SPV_VALVE_mixed_float_dot_product"], capabilities = [6912], id = 6916)
float OpFDot2MixAcc32VALVE(f16vec2 a, f16vec2 b, float sum);

float add_dot(uint a, uint b, float sum) {
    return OpFDot2MixAcc32VALVE(unpackFloat2x16(a), unpackFloat2x16(b), sum);
}
#endif

const uint DOWN = LANES / 8, OWN_ROWS = M / DOWN, OWN_COLUMNS = N / 8, QUADS = K_STEP / 4;

struct Left {
    uvec2 quads[16];
};

struct Right {
    uvec2 quads[8];
};

struct Sums {
    float values[8];
};

#define own_subgroup() (gl_LocalInvocationID.x / LANES)
#define own_lane() (gl_LocalInvocationID.x % LANES)
#define barrier_for_lanes() barrier()
#define FOR_SUMS [[unroll]] for (uint i = 0; i < OWN_ROWS * OWN_COLUMNS; i++)

Sums zero_sums() {
    return Sums(float[8](0, 0, 0, 0, 0, 0, 0, 0));
}

Sums multiply_add(Left left, Right right, Sums sums) {
    [[unroll]] for (uint step = 0; step < QUADS * OWN_ROWS * OWN_COLUMNS; step++) {
        uint i = step % (OWN_ROWS * OWN_COLUMNS), quad = step / (OWN_ROWS * OWN_COLUMNS);
        uvec2 a = left.quads[i / OWN_COLUMNS * QUADS + quad], b = right.quads[i % OWN_COLUMNS * QUADS + quad];
        sums.values[i] = add_dot(a.y, b.y, add_dot(a.x, b.x, sums.values[i]));
    }
    return sums;
}

Sums multiply_elements(Sums a, Sums b) {
    FOR_SUMS a.values[i] *= b.values[i];
    return a;
}

void load_left(out Left left, uint at, uint pitch) {
    [[unroll]] for (uint i = 0; i < OWN_ROWS * QUADS; i++) {
        left.quads[i] = staged[at + (own_lane() / 8 + i / QUADS * DOWN) * pitch + i % QUADS];
    }
}

void load_right(out Right right, uint at, uint pitch) {
    [[unroll]] for (uint i = 0; i < OWN_COLUMNS * QUADS; i++) {
        right.quads[i] = staged[at + (own_lane() % 8 + i / QUADS * 8) * pitch + i % QUADS];
    }
}

// The element that holds a lane's sum i, which is the first or the second of its two.
uint place_of(uint i, uint at, uint pitch) {
    return at + (own_lane() / 8 + i / OWN_COLUMNS * DOWN) * pitch + own_lane() % 8 / 2 + i % OWN_COLUMNS * 4;
}

void load_sums(out Sums sums, uint at, uint pitch) {
    FOR_SUMS sums.values[i] = uintBitsToFloat(staged[place_of(i, at, pitch)][own_lane() % 2]);
}

void store_sums(Sums sums, uint at, uint pitch) {
    FOR_SUMS staged[place_of(i, at, pitch)][own_lane() % 2] = floatBitsToUint(sums.values[i]);
}
