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

// Drivers inline every call before they specialize. So these functions have few calls and no early
// return, which keeps down the time that each variant takes to compile.

uint word(uint operand, uint at) {
    return operand == 0 ? target_words[at] : operand == 1 ? a_words[at]
        : operand == 2 ? b_words[at] : c_words[at];
}

uvec4 load_vec4(uint operand, uint at) {
    return operand == 0 ? target_vec4s[at] : operand == 1 ? a_vec4s[at]
        : operand == 2 ? b_vec4s[at] : c_vec4s[at];
}

// The words of four neighbours. With ONE_VEC4 they are 16-bit values, two in each word.
uvec4 words(uint operand, uint access, uvec4 at) {
    uvec4 found = uvec4(word(operand, at.x));
    if (access != REPEATED) found.zw = uvec2(word(operand, access == ONE_VEC4 ? at.x + 1 : at.z));
    if (access == SCATTERED) found.yw = uvec2(word(operand, at.y), word(operand, at.w));
    return found;
}

uint bits_in(uint type) {
    return type == UINT8 || type == BOOL ? 8
        : type == FLOAT16 || type == BFLOAT16 || type == INT16 ? 16 : type == INT64 ? 64 : 32;
}

// The bits of four int32 values if `integers`, else of four float32 values.
uvec4 load(uint operand, uint type, uint access, uvec4 at, bool integers) {
    uint size = bits_in(type), in_a_word = max(32 / size, 1);
    uvec4 bits = at;
    if (type != IOTA && access == ONE_VEC4 && size == 32) {
        bits = load_vec4(operand, at.x / 4);
    } else if (type != IOTA) {
        bits = words(operand, access, size == 64 ? 2 * at : at / in_a_word);
        uvec4 place = access == ONE_VEC4 ? uvec4(0, 1, 0, 1) : at % in_a_word;
        if (size < 32) bits = bits >> place * size & (1u << size) - 1;
    }
    if (type == FLOAT16) bits = float16_to_bits(bits);
    if (type == BFLOAT16) bits <<= 16;
    if (type == INT64) {
        ivec4 low = ivec4(bits), high = ivec4(words(operand, access, 2 * at + 1));
        // As an integer it saturates, so that an index which is out of range stays so.
        bits = integers ? mix(uvec4(high >> 31 ^ 0x7fffffff), bits, equal(high, low >> 31))
            : floatBitsToUint(vec4(high - (low >> 31)) * 4294967296.0 + vec4(low));
    } else if (type >= INT32 && !integers) {
        bits = floatBitsToUint(vec4(ivec4(bits)));
    }
    return bits;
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
