#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// The matrix product for software drivers, whose invocations are the lanes of a SIMD register.
// There a load from a buffer is slow, but one that all lanes make from shared memory is a single
// instruction. So a workgroup keeps a strip of A's rows there, and sweeps B's columns past it.

#include "include/matmul.glsl"

const uint MOST_BLOCKS = 4;  // that an invocation sums
const uint STRIP_VEC4S = 1024;  // the 16 KiB that every device has
const uint DEPTH = STRIP_VEC4S / ROW_BLOCKS;
shared vec4 strip[STRIP_VEC4S];

void sweep(Tile tile, uint column, uint first, uint depth) {
    mat4 sums[MOST_BLOCKS];
    [[unroll]] for (uint i = 0; i < ROW_BLOCKS; i++) sums[i] = mat4(0);
    for (uint k = 0; k < depth; k += 4) {
        mat4 b = load_block(B, tile.starts[B], column, first + k);
        [[unroll]] for (uint i = 0; i < ROW_BLOCKS; i++) {
            [[unroll]] for (uint step = 0; step < 4; step++) {
                add_products(sums[i], strip[(k + step) * ROW_BLOCKS + i], b[step]);
            }
        }
    }
    [[unroll]] for (uint i = 0; i < ROW_BLOCKS; i++) {
        store_block(tile.starts, tile.row + 4 * i, column, sums[i], resumes != 0 || first > 0);
    }
}

void main() {
    uint id = gl_LocalInvocationID.x, width = 4 * gl_WorkGroupSize.x;
    Tile tile = find_tile(4 * ROW_BLOCKS, width * COLUMN_BLOCKS);
    uint end = min(tile.column + width * COLUMN_BLOCKS, columns);

    for (uint first = 0; first < inner; first += DEPTH) {
        uint depth = min(DEPTH, inner - first);
        for (uint n = id; n < (depth + 3) / 4 * ROW_BLOCKS; n += gl_WorkGroupSize.x) {
            uint k = n / ROW_BLOCKS * 4, i = n % ROW_BLOCKS;
            mat4 a = load_block(A, tile.starts[A], tile.row + 4 * i, first + k);
            [[unroll]] for (uint step = 0; step < 4; step++) {
                strip[(k + step) * ROW_BLOCKS + i] = a[step];
            }
        }
        barrier();
        for (uint left = tile.column; left < end; left += width) {
            sweep(tile, left + 4 * id, first, depth);
        }
        barrier();
    }
}
