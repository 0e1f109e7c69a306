#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require

// The product of float16 matrices on a device's matrix units, with float32 sums. Strips of both
// operands go through shared memory with their inner axis contiguous, which is the layout that all
// those units load fastest. Here ROW_BLOCKS and COLUMN_BLOCKS count a subgroup's matrices.

#include "include/matmul.glsl"

layout(constant_id = 9) const uint N = 16;  // The device multiplies matrices of N × N.
layout(constant_id = 10) const uint SUBGROUPS_DOWN = 2;
layout(constant_id = 11) const uint SUBGROUPS_ACROSS = 4;

const uint HEIGHT = N * ROW_BLOCKS * SUBGROUPS_DOWN, WIDTH = N * COLUMN_BLOCKS * SUBGROUPS_ACROSS;
const uint LANES = gl_WorkGroupSize.x / (SUBGROUPS_DOWN * SUBGROUPS_ACROSS);
const uint DEPTH = 32;
const uint PITCH = DEPTH / 4 + 2;  // of a line, in uvec2s. The padding spreads lines over the banks.
const uint MOST_MATRICES = 16;

shared uvec2 strips[256 * PITCH];  // A's lines, then B's
shared vec4 results[8 * 16 * 16 / 4];  // one matrix for each subgroup

#define MATRIX(type, use) coopmat<type, gl_ScopeSubgroup, N, N, use>

// Four float16 values for each of four lines.
struct Block {
    uvec2 lines[4];
};

uvec2 four_halves(uint operand, uvec4 at, bool is_vec4) {
    if (operand == B && nibble(TYPES, B) == NF4) {
        vec4 values = is_vec4 ? load_vec4(B, at.x) : words(B, at);
        return uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
    }
    if (is_vec4) return operand == A ? a_pairs[at.x / 4] : b_pairs[at.x / 4];
    uvec4 bits = four_words(operand, at / 2) >> at % 2 * 16 & 0xffffu;
    return bits.xz | bits.yw << 16;
}

// The place of a strip's block, as its first line and its depth. Neighbours take neighbouring memory.
uvec2 block_place(uint operand, uint index) {
    uint blocks = (operand == A ? HEIGHT : WIDTH) / 4;
    if ((operand == A ? A_VEC4_AXIS : B_VEC4_AXIS) == ALONG_OUTER) {
        return 4 * uvec2(index % blocks, index / blocks);
    }
    return 4 * uvec2(index / (DEPTH / 4), index % (DEPTH / 4));
}

// As load_block, but the values stay float16.
Block fetch(uint operand, uint start, uint outer, uint k) {
    uint axis = operand == A ? A_VEC4_AXIS : B_VEC4_AXIS, length = operand == A ? rows : columns;
    uint outer_stride = operand == A ? row_strides[A] : column_strides[B];
    uvec4 ks = k + uvec4(0, 1, 2, 3), outers = outer + uvec4(0, 1, 2, 3);
    uvec4 along_inner = (RAGGED ? min(ks, inner - 1) : ks) * inner_strides[operand];
    uvec4 along_outer = start + min(outers, length - 1) * outer_stride;
    Block block;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 at = axis == ALONG_OUTER ? along_outer + along_inner[i] : along_outer[i] + along_inner;
        block.lines[i] = four_halves(operand, at, axis != NOWHERE);
    }
    if (axis == ALONG_OUTER) {
        Block given = block;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uvec4 bits = uvec4(
                given.lines[0][i / 2], given.lines[1][i / 2], given.lines[2][i / 2], given.lines[3][i / 2]);
            bits = bits >> i % 2 * 16 & 0xffffu;
            block.lines[i] = bits.xz | bits.yw << 16;
        }
    }
    uvec4 kept = uvec4(lessThan(ks, uvec4(inner))) * 0xffffu;
    [[unroll]] for (uint i = 0; RAGGED && i < 4; i++) block.lines[i] &= kept.xz | kept.yw << 16;
    return block;
}

// An invocation loads up to two blocks of each operand. The number is that of a load.
#define FOR_LOADS(action) \
    [[unroll]] for (uint i = 0; i < 4; i++) { \
        uint operand = A + i / 2, index = gl_LocalInvocationID.x + i % 2 * gl_WorkGroupSize.x; \
        uint blocks = (operand == A ? HEIGHT : WIDTH) * DEPTH / 16; \
        if (i % 2 * gl_WorkGroupSize.x < blocks && index < blocks) { \
            uvec2 place = block_place(operand, index); \
            action; \
        } \
    }

void put(uint line, uint depth, Block block) {
    [[unroll]] for (uint i = 0; i < 4; i++) strips[(line + i) * PITCH + depth / 4] = block.lines[i];
}

void main() {
    Tile tile = find_tile(HEIGHT, WIDTH);
    uvec2 corner = uvec2(tile.row, tile.column);
    uint top = gl_SubgroupID / SUBGROUPS_ACROSS * N * ROW_BLOCKS;
    uint left = gl_SubgroupID % SUBGROUPS_ACROSS * N * COLUMN_BLOCKS;

    MATRIX(float, gl_MatrixUseAccumulator) sums[MOST_MATRICES];
    [[unroll]] for (uint i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; i++) {
        sums[i] = MATRIX(float, gl_MatrixUseAccumulator)(0.0);
    }

    // The next strips are on their way from memory while these are multiplied.
    Block next[4];
    FOR_LOADS(next[i] = fetch(operand, tile.starts[operand], corner[i / 2] + place.x, place.y))
    for (uint k = 0; k < inner; k += DEPTH) {
        FOR_LOADS(put(i / 2 * HEIGHT + place.x, place.y, next[i]))
        barrier();
        if (k + DEPTH < inner) {
            FOR_LOADS(next[i] = fetch(
                operand, tile.starts[operand], corner[i / 2] + place.x, k + DEPTH + place.y))
        }
        for (uint depth = 0; depth < DEPTH; depth += N) {
            MATRIX(float16_t, gl_MatrixUseB) b[4];
            [[unroll]] for (uint j = 0; j < COLUMN_BLOCKS; j++) {
                uint at = (HEIGHT + left + j * N) * PITCH + depth / 4;
                coopMatLoad(b[j], strips, at, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
            }
            [[unroll]] for (uint i = 0; i < ROW_BLOCKS; i++) {
                MATRIX(float16_t, gl_MatrixUseA) a;
                uint at = (top + i * N) * PITCH + depth / 4;
                coopMatLoad(a, strips, at, PITCH, gl_CooperativeMatrixLayoutRowMajor);
                [[unroll]] for (uint j = 0; j < COLUMN_BLOCKS; j++) {
                    sums[i * COLUMN_BLOCKS + j] = coopMatMulAdd(a, b[j], sums[i * COLUMN_BLOCKS + j]);
                }
            }
        }
        barrier();
    }

    // Which lane has which element is the driver's secret, so the results pass through memory.
    uint own = gl_SubgroupID * N * N / 4;
    [[unroll]] for (uint i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; i++) {
        coopMatStore(sums[i], results, own, N / 4, gl_CooperativeMatrixLayoutRowMajor);
        barrier();
        [[unroll]] for (uint turn = 0; turn < (N * N / 4 + LANES - 1) / LANES; turn++) {
            uint at = gl_SubgroupInvocationID + turn * LANES;
            uint row = tile.row + top + i / COLUMN_BLOCKS * N + at / (N / 4);
            uint column = tile.column + left + i % COLUMN_BLOCKS * N + at % (N / 4) * 4;
            if (at < N * N / 4) store_row(tile.starts, row, column, results[own + at], resumes != 0);
        }
        barrier();
    }
}
