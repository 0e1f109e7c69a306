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
// Only a float32 target can hold the sums from one part to the next.
#define IN_PARTS (TILES > 1 && vec4_axis(B) != ALONG_INNER && type_of(TARGET) == FLOAT32)

const uint MOST_BLOCKS = 32;
mat4 sums[MOST_BLOCKS];

void add_pair(Tile tile, uint left, uint right, uint first, uint end) {
    uint column = tile.column + 4 * gl_LocalInvocationID.x;
    [[dont_unroll]] for (uint turn = first; turn < end; turn += 4) {
        // A driver may load once more as the loop ends, and nothing checks these addresses.
        uint k = min(turn, (inner_length(left) - 1) & ~3u);
        [[unroll]] for (uint j = 0; j < COLUMN_BLOCKS; j++) {
            mat4 b = load_block(right, tile, column + j * 4 * gl_WorkGroupSize.x, k);
            [[unroll]] for (uint i = 0; i < ROW_BLOCKS; i++) {
                mat4 a = load_block(left, tile, tile.row + 4 * i, k);
                [[unroll]] for (uint step = 0; step < 4; step++) {
                    add_products(sums[j * ROW_BLOCKS + i], a[step], b[step]);
                }
            }
        }
    }
}

// Row i of this invocation's, counted down each column of blocks in turn.
void store_own_row(Tile tile, uint i, vec4 row, bool resumes) {
    uint height = ROWS_OF_A_BLOCK * ROW_BLOCKS, quad = gl_LocalInvocationID.x + i / height * gl_WorkGroupSize.x;
    store_row(tile, tile.row + i % height, tile.column + 4 * quad, row, resumes);
}

void multiply(Tile tile, uint first, uint end) {
    [[unroll]] for (uint i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; i++) sums[i] = mat4(0);
    if (RANK > 0) add_pair(tile, LOW_A, LOW_B, 0, first == 0 ? RANK : 0);
    add_pair(tile, A, B, first, end);

    // Only the plainest store is unrolled, since the others would take seconds to compile.
    const uint ROWS = ROWS_OF_A_BLOCK * ROW_BLOCKS * COLUMN_BLOCKS;
    bool is_plain = type_of(TARGET) == FLOAT32 && !RAGGED_COLUMNS, resumes = IN_PARTS && first > 0;
    vec4 rows_in_memory[4 * MOST_BLOCKS];
    [[unroll]] for (uint i = 0; i < ROWS; i++) {
        vec4 row = sums[i / ROWS_OF_A_BLOCK][i % ROWS_OF_A_BLOCK];
        if (is_plain) store_own_row(tile, i, row, resumes);
        else rows_in_memory[i] = row;
    }
    [[dont_unroll]] for (uint i = 0; !is_plain && i < ROWS; i++) store_own_row(tile, i, rows_in_memory[i], resumes);
}

void main() {
    uint height = ROWS_OF_A_BLOCK * ROW_BLOCKS;
    Tile top = find_tile(TILES * height, 4 * gl_WorkGroupSize.x * COLUMN_BLOCKS);
    if (is_spare(top)) return;
    uint part = IN_PARTS ? PART : inner, parts = max(1, (top.inner + part - 1) / part);
    uint tiles = min(TILES, (rows - top.row + height - 1) / height);
    for (uint turn = 0; turn < parts * tiles; turn++) {
        uint first = turn / tiles * part;
        Tile tile = Tile(top.starts, top.row + turn % tiles * height, top.column, top.inner);
        multiply(tile, first, min(first + part, top.inner));
    }
}
