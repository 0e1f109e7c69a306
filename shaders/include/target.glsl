// The target of a kernel, at binding 0, and stores to it in any element type.

#include "formats.glsl"

// How four neighbours along the last axis lie in memory.
const uint SCATTERED = 0, ONE_VEC4 = 1, REPEATED = 2;

layout(binding = 0, std430) buffer Target { uint target_words[]; };
#ifndef target_vec4s
layout(binding = 0, std430) buffer TargetVec4s { uvec4 target_vec4s[]; };
#endif

uint bits_in(uint type) {
    return type == UINT8 || type == BOOL ? 8
        : type == FLOAT16 || type == BFLOAT16 || type == INT16 ? 16 : type == INT64 ? 64 : 32;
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
