#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// The product of 16-bit matrices on a device's matrix units. Strips of both factors go through
// shared memory, and are rounded or decoded on their way. Here ROW_BLOCKS and COLUMN_BLOCKS count a
// subgroup's matrices.
//
// A narrow product has too few tiles to fill a device. So there the tile is small and the strip
// deep, and the subgroups lie in layers that each take a part of its depth.

#include "include/matmul.glsl"
#include "include/cooperative.glsl"
#include "include/nf4-table.glsl"

layout(constant_id = 9) const uint SUBGROUPS_DOWN = 2;
layout(constant_id = 10) const uint SUBGROUPS_ACROSS = 4;
layout(constant_id = 15) const uint DEPTH = 32;  // of a strip

const uint HEIGHT = M * ROW_BLOCKS * SUBGROUPS_DOWN, WIDTH = N * COLUMN_BLOCKS * SUBGROUPS_ACROSS;
const uint IN_A_LAYER = SUBGROUPS_DOWN * SUBGROUPS_ACROSS, LAYERS = gl_WorkGroupSize.x / LANES / IN_A_LAYER;
const uint PITCH = DEPTH / 4 + 2;  // of a line. The padding spreads lines over the banks.
const uint MOST_MATRICES = 16, MOST_ACROSS = 4;

Sums sums[MOST_MATRICES];
uint top, left, layer;  // of this subgroup, within the tile

// An invocation takes at most one block of each factor's strip.
struct Share {
    bool exists;
    uvec2 place;
    uvec4 lines;
    uvec4 fetched[4];
};

Share share_of(uint factor, Tile tile) {
    uint size = gl_WorkGroupSize.x, lines = is_left(factor) ? HEIGHT : WIDTH, blocks = lines * DEPTH / 16;
    uint index = is_left(factor) || blocks == size ? gl_LocalInvocationID.x : (gl_LocalInvocationID.x + size / 2) % size;
    Share share;
    share.exists = blocks == size || index < blocks;
    share.place = block_place(index % blocks, lines, DEPTH, vec4_axis(factor) == ALONG_OUTER);
    share.lines = line_starts(factor, tile, (is_left(factor) ? tile.row : tile.column) + share.place.x);
    // Without a ragged end, all invocations then step by the same amount, which scalar units work out.
    if (!is_ragged(factor)) share.lines += share.place.y * inner_stride(factor);
    return share;
}

void fetch_share(uint factor, inout Share share, uint k) {
    if (!share.exists) return;
    if (is_ragged(factor)) k += share.place.y;
    [[unroll]] for (uint i = 0; i < 4; i++) share.fetched[i] = fetch_part(factor, share.lines, k, i);
}

void stage_share(uint factor, Share share, uint k) {
    if (!share.exists) return;
    uint type = fetched_type(factor);
    Block block;
    mat4 values;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 bits = share.fetched[i];
        block.lines[i] = bits.xy;
        if (is_nf4(type)) values[i] = looked_up(fetched_codes(bits)) * nf4_scales(type, bits.yyyy, bits.zzzz);
        else values[i] = uintBitsToFloat(type == FLOAT32 ? bits : widen(bits.xy, type));
    }
    bool turns = vec4_axis(factor) == ALONG_OUTER;
    if (type != FACTOR_TYPE) block = block_of(turns ? transpose(values) : values);
    else if (turns) block = transposed(block);
    if (is_ragged(factor)) {
        uvec4 kept = uvec4(lessThan(k + share.place.y + FOUR, uvec4(inner_length(factor)))) * 0xffffu;
        [[unroll]] for (uint i = 0; i < 4; i++) block.lines[i] &= kept.xz | kept.yw << 16;
    }
    stage(block, ((is_left(factor) ? 0 : HEIGHT) + share.place.x) * PITCH + share.place.y / 4, PITCH);
}

void multiply_strips(uint steps) {
    for (uint step = 0; step < steps; step++) {
        uint quad = (step * LAYERS + layer) * K_STEP / 4;
        Right b[MOST_ACROSS];
        [[unroll]] for (uint j = 0; j < COLUMN_BLOCKS; j++) load_right(b[j], (HEIGHT + left + j * N) * PITCH + quad, PITCH);
        Left a;
        [[unroll]] for (uint i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; i++) {
            if (i % COLUMN_BLOCKS == 0) load_left(a, (top + i / COLUMN_BLOCKS * M) * PITCH + quad, PITCH);
            sums[i] = multiply_add(a, b[i % COLUMN_BLOCKS], sums[i]);
        }
    }
}

// The next strips are on their way from memory while these are multiplied.
void add_pair(Tile tile, uint left_factor, uint right_factor, uint length, uint depth) {
    Share a = share_of(left_factor, tile), b = share_of(right_factor, tile);
    fetch_share(left_factor, a, 0);
    fetch_share(right_factor, b, 0);
    stage_share(left_factor, a, 0);
    stage_share(right_factor, b, 0);
    for (uint k = 0; k < length; k += DEPTH) {
        // After the last strip it fetches that again, since a branch would make the loads wait.
        uint next = k + DEPTH < length ? k + DEPTH : k;
        fetch_share(left_factor, a, next);
        fetch_share(right_factor, b, next);
        barrier();
        multiply_strips((depth + K_STEP * LAYERS - 1) / (K_STEP * LAYERS));
        barrier();
        stage_share(left_factor, a, next);
        stage_share(right_factor, b, next);
    }
    barrier();
}

void store_matrix(Tile tile, uint row, uint column) {
    const uint SIZE = M * N / 2;
    [[unroll]] for (uint turn = 0; turn < (M * N / 4 + LANES - 1) / LANES; turn++) {
        uint at = own_lane() + turn * LANES;
        if (layer == 0 && at < M * N / 4) {
            vec4 total = four_sums(own_subgroup() * SIZE + 2 * at);
            for (uint i = 1; i < LAYERS; i++) total += four_sums((own_subgroup() + i * IN_A_LAYER) * SIZE + 2 * at);
            store_row(tile, row + at / (N / 4), column + at % (N / 4) * 4, total, false);
        }
    }
}

// Without layers, a subgroup reads only what it has written itself.
void wait_for_layers() {
    if (LAYERS > 1) barrier();
    else barrier_for_lanes();
}

void main() {
    Tile tile = find_tile(HEIGHT, WIDTH);
    if (is_spare(tile)) return;
    top = own_subgroup() % IN_A_LAYER / SUBGROUPS_ACROSS * M * ROW_BLOCKS;
    left = own_subgroup() % SUBGROUPS_ACROSS * N * COLUMN_BLOCKS;
    layer = LAYERS > 1 ? own_subgroup() / IN_A_LAYER : 0;
    if (is_nf4(fetched_type(B))) fill_nf4_table();

    [[unroll]] for (uint i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; i++) sums[i] = zero_sums();
    if (RANK > 0) add_pair(tile, LOW_A, LOW_B, RANK, min(RANK, DEPTH));
    add_pair(tile, A, B, tile.inner, DEPTH);

    [[unroll]] for (uint i = 0; i < ROW_BLOCKS * COLUMN_BLOCKS; i++) {
        store_sums(sums[i], own_subgroup() * M * N / 2, N / 2);
        wait_for_layers();
        store_matrix(tile, tile.row + top + i / COLUMN_BLOCKS * M, tile.column + left + i % COLUMN_BLOCKS * N);
        wait_for_layers();
    }
}
