// Loads and stores of four strided operands, in any element type. Operand 0 is the target.

#include "formats.glsl"

// How four neighbours along the last axis lie in memory.
const uint SCATTERED = 0, ONE_VEC4 = 1, REPEATED = 2;

layout(binding = 0, std430) buffer Target { uint target_words[]; };
layout(binding = 0, std430) buffer TargetVec4s { uvec4 target_vec4s[]; };
layout(binding = 1, std430) readonly buffer A { uint a_words[]; };
layout(binding = 1, std430) readonly buffer AVec4s { uvec4 a_vec4s[]; };
layout(binding = 2, std430) readonly buffer B { uint b_words[]; };
layout(binding = 2, std430) readonly buffer BVec4s { uvec4 b_vec4s[]; };
layout(binding = 3, std430) readonly buffer C { uint c_words[]; };
layout(binding = 3, std430) readonly buffer CVec4s { uvec4 c_vec4s[]; };

uint word(uint operand, uint at) {
    if (operand == 0) return target_words[at];
    if (operand == 1) return a_words[at];
    if (operand == 2) return b_words[at];
    return c_words[at];
}

uvec4 load_vec4(uint operand, uint at) {
    if (operand == 0) return target_vec4s[at];
    if (operand == 1) return a_vec4s[at];
    if (operand == 2) return b_vec4s[at];
    return c_vec4s[at];
}

uint bits_in(uint type) {
    if (type == UINT8 || type == BOOL) return 8;
    return type == FLOAT16 || type == BFLOAT16 || type == INT16 ? 16 : 32;
}

// As an integer, an int64 saturates, so that an index which is out of range stays so.
uint element(uint operand, uint type, uint at, bool integers) {
    if (bits_in(type) == 16) return word(operand, at / 2) >> at % 2 * 16 & 0xffffu;
    if (bits_in(type) == 8) return word(operand, at / 4) >> at % 4 * 8 & 0xffu;
    if (type != INT64) return word(operand, at);
    int low = int(word(operand, 2 * at)), high = int(word(operand, 2 * at + 1));
    if (!integers) return floatBitsToUint(float(high - (low >> 31)) * 4294967296.0 + float(low));
    return high == low >> 31 ? uint(low) : high < 0 ? 0x80000000u : 0x7fffffffu;
}

// The bits of four int32 values if `integers`, else of four float32 values.
uvec4 load(uint operand, uint type, uint access, uvec4 at, bool integers) {
    uvec4 bits;
    if (type == IOTA) {
        bits = at;
    } else if (access == ONE_VEC4 && bits_in(type) == 16) {
        uvec2 pairs = uvec2(word(operand, at.x / 2), word(operand, at.x / 2 + 1));
        bits = pairs.xxyy >> uvec4(0, 16, 0, 16) & 0xffffu;
    } else if (access == ONE_VEC4) {
        bits = load_vec4(operand, at.x / 4);
    } else if (access == REPEATED) {
        bits = uvec4(element(operand, type, at.x, integers));
    } else {
        bits = uvec4(
            element(operand, type, at.x, integers), element(operand, type, at.y, integers),
            element(operand, type, at.z, integers), element(operand, type, at.w, integers));
    }
    if (type == FLOAT16) bits = float16_to_bits(bits);
    if (type == BFLOAT16) bits <<= 16;
    if (integers || type < INT32 || type == INT64) return bits;
    return floatBitsToUint(vec4(ivec4(bits)));
}

// Other invocations may own the rest of a word, so part of one is written with atomics.
void store_element(uint type, uint at, uint bits) {
    if (type == INT64) {
        target_words[2 * at] = bits;
        target_words[2 * at + 1] = uint(int(bits) >> 31);
    } else if (bits_in(type) == 32) {
        target_words[at] = bits;
    } else {
        uint in_a_word = 32 / bits_in(type), shift = at % in_a_word * bits_in(type);
        uint mask = 0xffffffffu >> 32 - bits_in(type) << shift;
        atomicAnd(target_words[at / in_a_word], ~mask);
        atomicOr(target_words[at / in_a_word], bits << shift & mask);
    }
}

// Of the first `count` values, given as int32 or float32.
void store(uint type, uint access, uvec4 at, uint count, uvec4 bits) {
    if (type == FLOAT16) bits = bits_to_float16(bits, false, uvec4(0));
    if (type == BFLOAT16) bits = bits_to_bfloat16(bits, false, uvec4(0));
    if (access == ONE_VEC4 && count >= 4) {
        if (bits_in(type) == 32) {
            target_vec4s[at.x / 4] = bits;
        } else {
            target_words[at.x / 2] = bits.x | bits.y << 16;
            target_words[at.x / 2 + 1] = bits.z | bits.w << 16;
        }
        return;
    }
    store_element(type, at.x, bits.x);
    if (count > 1) store_element(type, at.y, bits.y);
    if (count > 2) store_element(type, at.z, bits.z);
    if (count > 3) store_element(type, at.w, bits.w);
}
