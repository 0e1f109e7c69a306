#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// The matrix product for GPUs. A workgroup loads a strip of each operand into shared memory, and
// each invocation multiplies out a few blocks from there.

#include "include/matmul.glsl"

layout(constant_id = 9) const uint ACROSS = 16;  // invocations in a row of the workgroup
layout(constant_id = 10) const uint DEPTH = 16;  // of a strip, along the inner axis
// Vec4s after each line of the strips, so that neighbouring lines start in different banks.
layout(constant_id = 11) const uint PADDING = 0;

// That an invocation sums. Before 1.3.0, MoltenVK sized an array by a constant's default value.
const uint MOST_BLOCKS = 4;

// The 16 KiB that every device has. A line has A's part, then B's, and then the padding.
shared vec4 strips[1024];

uint line(uint depth) {
    return depth * (gl_WorkGroupSize.x / ACROSS * ROW_BLOCKS + ACROSS * COLUMN_BLOCKS + PADDING);
}

// Neighbouring invocations take neighbouring memory.
void load_strip(uint factor, Tile tile, uint outer, uint k, uint vec4s, uint first, uint block_index) {
    bool inner_first = vec4_axis(factor) == ALONG_INNER;
    uint depth = 4 * (inner_first ? block_index % (DEPTH / 4) : block_index / vec4s);
    uint place = inner_first ? block_index / (DEPTH / 4) : block_index % vec4s;
    mat4 block = load_block(factor, tile, outer + 4 * place, k + depth);
    [[unroll]] for (uint i = 0; i < 4; i++) strips[line(depth + i) + first + place] = block[i];
}

void add_pair(inout mat4 sums[MOST_BLOCKS], Tile tile, uint left, uint right, uint length) {
    uint id = gl_LocalInvocationID.x, down = gl_WorkGroupSize.x / ACROSS;
    uint a_vec4s = down * ROW_BLOCKS, b_vec4s = ACROSS * COLUMN_BLOCKS;
    uint a_blocks = a_vec4s * DEPTH / 4, b_blocks = b_vec4s * DEPTH / 4;
    for (uint k = 0; k < length; k += DEPTH) {
        for (uint i = id; i < a_blocks + b_blocks; i += gl_WorkGroupSize.x) {
            if (i < a_blocks) load_strip(left, tile, tile.row, k, a_vec4s, 0, i);
            else load_strip(right, tile, tile.column, k, b_vec4s, a_vec4s, i - a_blocks);
        }
        barrier();
        for (uint depth = 0; depth < DEPTH; depth++) {
            [[unroll]] for (uint i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; i++) {
                vec4 a = strips[line(depth) + id / ACROSS + i / COLUMN_BLOCKS * down];
                vec4 b = strips[line(depth) + a_vec4s + id % ACROSS + i % COLUMN_BLOCKS * ACROSS];
                add_products(sums[i], a, b);
            }
        }
        barrier();
    }
}

void main() {
    uint x = gl_LocalInvocationID.x % ACROSS, y = gl_LocalInvocationID.x / ACROSS;
    uint down = gl_WorkGroupSize.x / ACROSS;
    Tile tile = find_tile(4 * down * ROW_BLOCKS, 4 * ACROSS * COLUMN_BLOCKS);
    if (is_spare(tile)) return;

    mat4 sums[MOST_BLOCKS];
    [[unroll]] for (uint i = 0; i < MOST_BLOCKS; i++) sums[i] = mat4(0);
    if (RANK > 0) add_pair(sums, tile, LOW_A, LOW_B, RANK);
    add_pair(sums, tile, A, B, tile.inner);

    [[unroll]] for (uint i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; i++) {
        uint row = tile.row + 4 * (y + i / COLUMN_BLOCKS * down);
        uint column = tile.column + 4 * (x + i % COLUMN_BLOCKS * ACROSS);
        store_block(tile, row, column, sums[i], false);
    }
}
