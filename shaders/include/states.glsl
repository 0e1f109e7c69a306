// A rule's states in memory: float32, bfloat16 held as INT16, or 8-bit codes.
// _kernels/update/formats.py is the twin, and explains the codes.

const uint BLOCK_VEC4S = 64;
const uint TOP_LEVEL = 0x7f7u;
const int NOT_FINITE = 0x800;  // as a level

layout(binding = 7, std430) restrict buffer State0 { Quad state_a[]; };
layout(binding = 7, std430) restrict buffer Halves0 { Pair halves_a[]; };
layout(binding = 7, std430) restrict buffer Codes0 { uint codes_a[]; };
layout(binding = 8, std430) restrict buffer State1 { Quad state_b[]; };
layout(binding = 8, std430) restrict buffer Halves1 { Pair halves_b[]; };
layout(binding = 8, std430) restrict buffer Codes1 { uint codes_b[]; };
layout(binding = 9, std430) restrict buffer State2 { Quad state_c[]; };
layout(binding = 9, std430) restrict buffer Halves2 { Pair halves_c[]; };
layout(binding = 9, std430) restrict buffer Codes2 { uint codes_c[]; };
layout(binding = 10, std430) restrict buffer Scales0 { int scales_a[]; };
layout(binding = 11, std430) restrict buffer Scales1 { int scales_b[]; };
layout(binding = 12, std430) restrict buffer Scales2 { int scales_c[]; };

// Without an optional feature, buffers cannot be indexed. `k` is always a constant.
#define LOAD(name, k, at) \
    (k == 0 ? name##_a[at] : k == 1 ? name##_b[at] : name##_c[at])
#define STORE(name, k, at, value) \
    if (k == 0) name##_a[at] = value; \
    else if (k == 1) name##_b[at] = value; \
    else name##_c[at] = value

bool has_state(uint k) {
    return k == 0 ? HAS_STATE0 : k == 1 ? HAS_STATE1 : HAS_STATE2;
}

uint format_of(uint k) {
    return nibble(STATE_FORMATS, k);
}

bool has_codes(uint k) {
    return format_of(k) == INT8 || format_of(k) == UINT8;
}

vec4 load_state(uint k, uint at, int scale) {
    if (!has_state(k)) return vec4(0);
    if (format_of(k) == FLOAT32) return uintBitsToFloat(from_quad(LOAD(state, k, at)));
    if (format_of(k) == INT16) return uintBitsToFloat(widen(from_pair(LOAD(halves, k, at)), BFLOAT16));
    uvec4 bytes = uvec4(LOAD(codes, k, at)) << uvec4(24, 16, 8, 0);
    ivec4 code = format_of(k) == INT8 ? ivec4(bytes) >> 24 : ivec4(bytes >> 24);
    uvec4 bits = uvec4((format_of(k) == INT8 ? abs(code) : code) + scale) << 20;
    if (format_of(k) == INT8) bits |= bytes & ~MAGNITUDE;
    if (format_of(k) == INT8) bits = mix(bits, uvec4(0x7fc00000u), equal(code, ivec4(-128)));
    else bits = mix(bits, uvec4(INFINITE), equal(code, ivec4(255)));
    return uintBitsToFloat(mix(uvec4(0), bits, bvec4(code)));
}

void store_floats(uint k, uint at, vec4 values, uvec4 noise) {
    if (format_of(k) == FLOAT32) {
        STORE(state, k, at, to_quad(floatBitsToUint(values)));
    } else {
        uvec2 pairs = narrow(floatBitsToUint(values), BFLOAT16, true, noise);
        STORE(halves, k, at, to_pair(pairs));
    }
}

// Signed for INT8. For UINT8, only 0 has level 0.
ivec4 levels_of(uint k, vec4 values, uvec4 noise) {
    uvec4 bits = floatBitsToUint(values), magnitude = bits & MAGNITUDE;
    ivec4 level = ivec4(min(round_off(magnitude, 20, true, noise), TOP_LEVEL));
    if (format_of(k) == UINT8) level = max(level, ivec4(min(magnitude, 1u)));
    else level = mix(level, -level, notEqual(bits, magnitude));
    return mix(level, ivec4(NOT_FINITE), greaterThanEqual(magnitude, uvec4(INFINITE)));
}

int scale_for(uint k, int top_level) {
    return max(top_level - (format_of(k) == UINT8 ? 254 : 127), 0);
}

void store_codes(uint k, uint at, ivec4 level, int scale) {
    ivec4 code = format_of(k) == UINT8
        ? min(level, max(level - scale, 1)) : level - clamp(level, -scale, scale);
    code = mix(code, ivec4(format_of(k) == UINT8 ? 255 : -128), equal(level, ivec4(NOT_FINITE)));
    uvec4 bytes = (uvec4(code) & 0xffu) << uvec4(0, 8, 16, 24);
    uint word = bytes.x | bytes.y | bytes.z | bytes.w;
    STORE(codes, k, at, word);
}
