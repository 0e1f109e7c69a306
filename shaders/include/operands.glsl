// Loads and stores of four strided operands, in any element type. Operand 0 is the target.

#include "target.glsl"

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
