// Products of small 16-bit matrices with float32 sums, which the lanes of a subgroup make together.
// Needs formats.glsl.
//
// Factors come from `staged`, with their inner axis contiguous, which is the layout that all matrix
// units load fastest. Which lane has which sum is the driver's secret, so results go back through it.

layout(constant_id = 11) const uint M = 16;  // A left factor is M × K, and a right one K × N.
layout(constant_id = 12) const uint N = 16;
layout(constant_id = 13) const uint K_STEP = 16;
layout(constant_id = 14) const uint LANES = 32;

#ifdef OF_BFLOAT16
const uint FACTOR_TYPE = BFLOAT16;
#else
const uint FACTOR_TYPE = FLOAT16;
#endif

// Places and pitches count its elements, which are four factors or two sums.
shared uvec2 staged[2560];

#ifdef DOT_PRODUCTS
#include "dot-products.glsl"
#else
#include "matrix-units.glsl"
#endif

#if defined(OF_BFLOAT16) || defined(EMULATED)
uvec2 narrowed(vec4 values) {
    return narrow(floatBitsToUint(values), FACTOR_TYPE, false, uvec4(0));
}
#else
// RoundingModeRTE for 16 bits. Without it a driver may round towards zero.
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4467], 4462, 16);

uvec2 narrowed(vec4 values) {
    return uvec2(packFloat2x16(f16vec2(values.xy)), packFloat2x16(f16vec2(values.zw)));
}
#endif

// Four lines of four factors.
struct Block {
    uvec2 lines[4];
};

Block block_of(mat4 values) {
    Block block;
    [[unroll]] for (uint i = 0; i < 4; i++) block.lines[i] = narrowed(values[i]);
    return block;
}

Block transposed(Block given) {
    Block block;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 bits = uvec4(
            given.lines[0][i / 2], given.lines[1][i / 2], given.lines[2][i / 2], given.lines[3][i / 2]);
        block.lines[i] = i % 2 == 0 ? bits.xz & 0xffffu | bits.yw << 16 : bits.xz >> 16 | bits.yw & 0xffff0000u;
    }
    return block;
}

void stage(Block block, uint at, uint pitch) {
    [[unroll]] for (uint i = 0; i < 4; i++) staged[at + i * pitch] = block.lines[i];
}

// Which of a strip's blocks to take, as its first line and its depth. Neighbouring invocations then
// read neighbouring memory, and write to different banks.
uvec2 block_place(uint index, uint lines, uint depth, bool is_transposed) {
    if (is_transposed) return 4 * uvec2(index / 8 % (lines / 4), index % 8 + index / (2 * lines) * 8);
    return 4 * uvec2(index / (depth / 4), index % (depth / 4));
}

vec4 four_sums(uint at) {
    return uintBitsToFloat(uvec4(staged[at], staged[at + 1]));
}
