// Random numbers from a counter and a key, with no state. _kernels/random.py is the twin.

const uint NOISE_STEP = 0x9e3779b9u;

// The finalizer of MurmurHash3, a bijection in which every bit affects all the others.
uvec4 scrambled(uvec4 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

uvec4 random_bits(uvec4 counter, uvec4 key) {
    return scrambled(scrambled(counter) + key);
}
