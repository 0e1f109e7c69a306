// The strided operands of elementwise.comp: 0 is the target, and 1 to 3 are the inputs.

#include "formats.glsl"

// Types, after those of formats.glsl. A number's bits are in its offset.
const uint INT32 = 3, INT64 = 4, UINT8 = 5, BOOL = 6, NUMBER = 7, POSITION = 8;
// How four neighbours along the last axis lie in memory.
const uint SCATTERED = 0, ONE_QUAD = 1, REPEATED = 2;

layout(binding = 0, std430) buffer Target { uint target_words[]; };
layout(binding = 0, std430) buffer TargetQuads { uvec4 target_quads[]; };
layout(binding = 1, std430) readonly buffer A { uint a_words[]; };
layout(binding = 1, std430) readonly buffer AQuads { uvec4 a_quads[]; };
layout(binding = 2, std430) readonly buffer B { uint b_words[]; };
layout(binding = 2, std430) readonly buffer BQuads { uvec4 b_quads[]; };
layout(binding = 3, std430) readonly buffer C { uint c_words[]; };
layout(binding = 3, std430) readonly buffer CQuads { uvec4 c_quads[]; };

uint word(uint operand, uint at) {
    if (operand == 0) return target_words[at];
    if (operand == 1) return a_words[at];
    if (operand == 2) return b_words[at];
    return c_words[at];
}

uvec4 quad(uint operand, uint at) {
    if (operand == 0) return target_quads[at];
    if (operand == 1) return a_quads[at];
    if (operand == 2) return b_quads[at];
    return c_quads[at];
}

// As an integer, an int64 saturates, so that an index which is out of range stays so.
uint element(uint operand, uint type, uint at, bool integers) {
    if (type == FLOAT16 || type == BFLOAT16) return word(operand, at / 2) >> at % 2 * 16 & 0xffffu;
    if (type == UINT8 || type == BOOL) return word(operand, at / 4) >> at % 4 * 8 & 0xffu;
    if (type != INT64) return word(operand, at);
    int low = int(word(operand, 2 * at)), high = int(word(operand, 2 * at + 1));
    if (!integers) return floatBitsToUint(float(high - (low >> 31)) * 4294967296.0 + float(low));
    return high == low >> 31 ? uint(low) : high < 0 ? 0x80000000u : 0x7fffffffu;
}

// The bits of four int32 values if `integers`, else of four float32 values.
uvec4 load(uint operand, uint type, uint access, uvec4 at, bool integers) {
    uvec4 bits;
    if (type == POSITION) bits = at;
    else if (access == ONE_QUAD) bits = quad(operand, at.x / 4);
    else if (access == REPEATED) bits = uvec4(element(operand, type, at.x, integers));
    else bits = uvec4(
        element(operand, type, at.x, integers), element(operand, type, at.y, integers),
        element(operand, type, at.z, integers), element(operand, type, at.w, integers));

    if (type == FLOAT16) bits = float16_to_bits(bits);
    if (type == BFLOAT16) bits <<= 16;
    if (integers || type < INT32 || type == INT64) return bits;
    return floatBitsToUint(vec4(ivec4(bits)));
}

void store(uint access, uvec4 at, uint count, uvec4 bits) {
    if (access == ONE_QUAD && count >= 4) {
        target_quads[at.x / 4] = bits;
        return;
    }
    target_words[at.x] = bits.x;
    if (count > 1) target_words[at.y] = bits.y;
    if (count > 2) target_words[at.z] = bits.z;
    if (count > 3) target_words[at.w] = bits.w;
}
