#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

// The matrix product for software drivers that have device addresses. They check the bounds of
// each lane's load from a buffer, but not of one through an address, and make only one load where
// all lanes want the same. So each lane sums a few columns of many rows, straight from memory.
// A product of one row takes a single lane, since then all of its loads are of that cheap kind.

#define BY_ADDRESS
#include "include/matmul.glsl"

layout(constant_id = 9) const uint ROWS_OF_A_BLOCK = 4;  // or fewer, for a product of one row

const uint MOST_BLOCKS = 32;

void main() {
    uint stride = 4 * gl_WorkGroupSize.x;
    Tile tile = find_tile(ROWS_OF_A_BLOCK * ROW_BLOCKS, stride * COLUMN_BLOCKS);
    uint column = tile.column + 4 * gl_LocalInvocationID.x;

    mat4 sums[MOST_BLOCKS];
    [[unroll]] for (uint i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; i++) sums[i] = mat4(0);
    for (uint turn = 0; turn < inner; turn += 4) {
        // A driver may load once more as the loop ends, and nothing checks these addresses.
        uint k = min(turn, (inner - 1) & ~3u);
        [[unroll]] for (uint j = 0; j < COLUMN_BLOCKS; j++) {
            mat4 b = load_block(B, tile.starts[B], column + j * stride, k);
            [[unroll]] for (uint i = 0; i < ROW_BLOCKS; i++) {
                mat4 a = load_block(A, tile.starts[A], tile.row + 4 * i, k);
                [[unroll]] for (uint step = 0; step < 4; step++) {
                    add_products(sums[j * ROW_BLOCKS + i], a[step], b[step]);
                }
            }
        }
    }
    [[unroll]] for (uint j = 0; j < COLUMN_BLOCKS; j++) {
        [[unroll]] for (uint i = 0; i < ROWS_OF_A_BLOCK * ROW_BLOCKS; i++) {
            vec4 row = sums[j * ROW_BLOCKS + i / 4][i % 4];
            store_row(tile.starts, tile.row + i, column + j * stride, row, resumes != 0);
        }
    }
}
