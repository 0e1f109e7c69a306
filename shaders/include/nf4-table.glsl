// The two values of each byte of nf4 codes, in shared memory. Needs nf4.glsl.

shared vec2 nf4_pairs[256];

void fill_nf4_table() {
    for (uint i = gl_LocalInvocationID.x; i < 256; i += gl_WorkGroupSize.x) {
        nf4_pairs[i] = nf4_values(uvec4(i, i >> 4, 0, 0)).xy;
    }
    barrier();
}

// Those of the lowest four codes.
vec4 looked_up(uint codes) {
    return vec4(nf4_pairs[codes & 255], nf4_pairs[codes >> 8 & 255]);
}
