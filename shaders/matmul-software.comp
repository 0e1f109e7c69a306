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

void add_steps(inout mat4 sums[MOST_BLOCKS], Tile tile, uint column, uint first, uint depth) {
    for (uint k = 0; k < depth; k += 4) {
        mat4 b = load_block(B, tile, column, first + k);
        [[unroll]] for (uint i = 0; i < ROW_BLOCKS; i++) {
            [[unroll]] for (uint step = 0; step < 4; step++) {
                add_products(sums[i], strip[(k + step) * ROW_BLOCKS + i], b[step]);
            }
        }
    }
}

void add_low_rank_steps(inout mat4 sums[MOST_BLOCKS], uint column, Tile tile) {
    [[dont_unroll]] for (uint k = 0; k < RANK; k += 4) {
        mat4 b = load_block(LOW_B, tile, column, k);
        [[unroll]] for (uint i = 0; i < ROW_BLOCKS; i++) {
            mat4 a = load_block(LOW_A, tile, tile.row + 4 * i, k);
            [[unroll]] for (uint step = 0; step < 4; step++) add_products(sums[i], a[step], b[step]);
        }
    }
}

void load_strip(Tile tile, uint first, uint depth) {
    for (uint n = gl_LocalInvocationID.x; n < (depth + 3) / 4 * ROW_BLOCKS; n += gl_WorkGroupSize.x) {
        uint k = n / ROW_BLOCKS * 4, i = n % ROW_BLOCKS;
        mat4 a = load_block(A, tile, tile.row + 4 * i, first + k);
        [[unroll]] for (uint step = 0; step < 4; step++) strip[(k + step) * ROW_BLOCKS + i] = a[step];
    }
}

// The columns from `start` to `end`. If that is one sweep, its sums stay in registers to the last.
void multiply(Tile tile, uint start, uint end, bool is_one_sweep) {
    mat4 sums[MOST_BLOCKS];
    for (uint first = 0; first < max(1, tile.inner); first += DEPTH) {
        uint depth = min(DEPTH, tile.inner - first);
        load_strip(tile, first, depth);
        barrier();
        for (uint left = start; left < end; left += 4 * gl_WorkGroupSize.x) {
            uint column = left + 4 * gl_LocalInvocationID.x;
            if (!is_one_sweep || first == 0) {
                [[unroll]] for (uint i = 0; i < ROW_BLOCKS; i++) sums[i] = mat4(0);
            }
            if (RANK > 0 && first == 0) add_low_rank_steps(sums, column, tile);
            add_steps(sums, tile, column, first, depth);
            if (!is_one_sweep || first + depth == tile.inner) {
                [[unroll]] for (uint i = 0; i < ROW_BLOCKS; i++) {
                    store_block(tile, tile.row + 4 * i, column, sums[i], !is_one_sweep && first > 0);
                }
            }
        }
        barrier();
    }
}

void main() {
    uint width = 4 * gl_WorkGroupSize.x * COLUMN_BLOCKS;
    Tile tile = find_tile(4 * ROW_BLOCKS, width);
    if (is_spare(tile)) return;
    // A 16-bit target cannot hold the sums from one strip to the next.
    bool is_one_sweep = type_of(TARGET) != FLOAT32;
    uint end = min(tile.column + width, columns), step = is_one_sweep ? 4 * gl_WorkGroupSize.x : width;
    for (uint start = tile.column; start < end; start += step) {
        multiply(tile, start, min(start + step, end), is_one_sweep);
    }
}
