// 4-bit NormalFloat weights. _kernels/nf4.py describes their blocks.

// A tree of selections, since an array with a varying index may be put in slow memory.
vec4 nf4_values(uvec4 codes) {
    const float VALUES[16] = {
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0};
#define BY_BIT(bit, low, high) mix(low, high, notEqual(codes & bit, uvec4(0)))
#define OF_2(i) BY_BIT(1u, vec4(VALUES[i]), vec4(VALUES[i + 1]))
#define OF_4(i) BY_BIT(2u, OF_2(i), OF_2(i + 2))
#define OF_8(i) BY_BIT(4u, OF_4(i), OF_4(i + 4))
    return BY_BIT(8u, OF_8(0), OF_8(8));
}

bool is_nf4(uint type) {
    return type == NF4 || type == PACKED_NF4;
}

// The word that holds an element's code.
uvec4 nf4_code_words(uint type, uvec4 at) {
    return at / 8 + at / (type == NF4 ? 64 : 256);
}

// The word that holds an element's scale.
uvec4 nf4_scale_words(uint type, uvec4 at) {
    return type == NF4 ? at / 64 * 9 + 8 : at / 256 * 33 + 32;
}

vec4 nf4_scales(uint type, uvec4 words, uvec4 at) {
    if (type == NF4) return uintBitsToFloat(words);
    return uintBitsToFloat((words >> 24 << 23) + ((words >> at / 64 % 4 * 6 & 63u) << 20));
}
