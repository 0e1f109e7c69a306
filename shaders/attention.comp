#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// Attention with plain float32 products, whose scores and sums stay in registers.

#include "include/attention.glsl"

// It holds strips of both factors of the scores, and later the weights that are made of them.
const uint DEPTH = 32, PITCH = 2 * TILE / 4 + 1;
shared vec4 tile[DEPTH * PITCH];

mat4 sums[8];

void put_block(uint operand, Side side, uint feature, uint depth, uint place, uint column) {
    mat4 block;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        block[i] = load_rounded(operand, side.head, side.first + 4 * place + i, feature + depth);
    }
    block = transpose(block);
    [[unroll]] for (uint i = 0; i < 4; i++) tile[(depth + i) * PITCH + column] = block[i];
}

mat4 dot_products(uint own_operand, Side own, uint other_operand, Side other, uint size) {
    uint id = gl_LocalInvocationID.x, depth = id % 8 * 4, column = id / 8;
    mat4 products = mat4(0);
    for (uint feature = 0; feature < size; feature += DEPTH) {
        if (column < 16) put_block(own_operand, own, feature, depth, column, column);
        else put_block(other_operand, other, feature, depth, column - 16, column);
        barrier();
        for (uint d = 0; d < min(DEPTH, size - feature); d++) {
            vec4 a = tile[d * PITCH + y], b = tile[d * PITCH + 16 + x];
            [[unroll]] for (uint i = 0; i < 4; i++) products[i] = fma(vec4(a[i]), b, products[i]);
        }
        barrier();
    }
    return products;
}

void put_weights(mat4 weights) {
    weights = transpose(weights);
    // The exclusive or spreads these stores over the banks.
    [[unroll]] for (uint j = 0; j < 4; j++) tile[(4 * x + j) * 16 + (y ^ x)] = weights[j];
}

void add_chunk(uint chunk, uint operand, Side other, uint feature) {
    for (uint first = 0; first < TILE; first += DEPTH) {
        [[unroll]] for (uint row = 0; row < DEPTH; row += 16) {
            strip[(y + row) * 16 + x] = load_rounded(operand, other.head, other.first + first + y + row, feature + 4 * x);
        }
        barrier();
        for (uint j = 0; j < DEPTH; j++) {
            vec4 a = tile[(first + j) * 16 + (y ^ (first + j) / 4)], b = strip[j * 16 + x];
            [[unroll]] for (uint i = 0; i < 4; i++) sums[chunk][i] = fma(vec4(a[i]), b, sums[chunk][i]);
        }
        barrier();
    }
}

void clear_sums() {
    [[unroll]] for (uint chunk = 0; chunk < 8; chunk++) sums[chunk] = mat4(0);
}

void shrink_sums(vec4 factors) {
    [[unroll]] for (uint i = 0; i < 16; i++) sums[i / 4][i % 4] *= factors[i % 4];
}

mat4 chunk_of(uint chunk) {
    return sums[chunk];
}
