#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#ifdef WIDE
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#endif

// The matrix product for software drivers that have device addresses. They check the bounds of
// each lane's load from a buffer, but not of one through an address, and make only one load where
// all lanes want the same. So each lane sums a few columns of many rows, straight from memory.
// A product of one row takes a single lane, since then all of its loads are of that cheap kind.

#define BY_ADDRESS
#include "include/matmul.glsl"

layout(constant_id = 9) const uint ROWS_OF_A_BLOCK = 4;  // or fewer, for a product of one row
// A workgroup takes this many tiles, one below the other, and a part of the inner axis at a time.
// So B's part is still in the cache for all but the first of them.
layout(constant_id = 10) const uint TILES = 1;
const uint PART = 256;

const uint MOST_BLOCKS = 32;

void multiply(Tile tile, uint first, uint end) {
    uint stride = 4 * gl_WorkGroupSize.x;
    uint column = tile.column + 4 * gl_LocalInvocationID.x;

    mat4 sums[MOST_BLOCKS];
    [[unroll]] for (uint i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; i++) sums[i] = mat4(0);
    for (uint turn = first; turn < end; turn += 4) {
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
            store_row(tile.starts, tile.row + i, column + j * stride, row, resumes != 0 || first > 0);
        }
    }
}

void main() {
    uint height = ROWS_OF_A_BLOCK * ROW_BLOCKS;
    Tile top = find_tile(TILES * height, 4 * gl_WorkGroupSize.x * COLUMN_BLOCKS);
    uint part = TILES > 1 && B_VEC4_AXIS != ALONG_INNER ? PART : inner;
    uint tiles = min(TILES, (rows - top.row + height - 1) / height);
    for (uint turn = 0; turn < (inner + part - 1) / part * tiles; turn++) {
        uint first = turn / tiles * part;
        Tile tile = Tile(top.starts, top.row + turn % tiles * height, top.column);
        multiply(tile, first, min(first + part, inner));
    }
}
