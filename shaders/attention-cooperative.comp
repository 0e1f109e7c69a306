#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// Attention with its products on matrix units. Each is a product of 64 × 64 × 64, of which a subgroup
// sums one rectangle. Scores pass through shared memory to the invocations that weigh them.

#include "include/attention.glsl"
#include "include/cooperative.glsl"

const uint SUBGROUPS = 256 / LANES, ACROSS = SUBGROUPS > 8 ? 4 : 2;
const uint HEIGHT = TILE * ACROSS / SUBGROUPS, WIDTH = TILE / ACROSS;  // of a subgroup's rectangle
const uint COLUMN_BLOCKS = WIDTH / N, MATRICES = HEIGHT / M * COLUMN_BLOCKS, MOST_MATRICES = 4;
// `staged` has the lines of the left factor and then those of the right one, or else a tile of sums.
const uint PITCH = TILE / 4 + 2, RIGHT = TILE * PITCH, PITCH_OF_SUMS = TILE / 2 + 2;

const uint SCORES = 8;  // They take one more chunk.
Sums sums[9 * MOST_MATRICES];

// Where this subgroup's matrix i starts.
uint row_of(uint i) {
    return own_subgroup() / ACROSS * HEIGHT + i / COLUMN_BLOCKS * M;
}

uint column_of(uint i) {
    return own_subgroup() % ACROSS * WIDTH + i % COLUMN_BLOCKS * N;
}

// Of 64 features of a tile. A line is a position or, if it `turns`, a feature.
void stage_factor(uint at, uint operand, Side side, uint first_feature, bool turns) {
    uvec2 place = block_place(gl_LocalInvocationID.x, TILE, TILE, turns);
    uint position = side.first + (turns ? place.y : place.x), feature = first_feature + (turns ? place.x : place.y);
    uint width = width_of(operand);
    bool is_ready = nibble(TYPES, operand) == FACTOR_TYPE && nibble(ACCESSES, operand) == ONE_VEC4 && width % 4 == 0;
    Block block;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (is_ready) {
            uvec2 pairs = two_words(operand, (row_start(operand, side.head, position + i) + min(feature, width - 4)) / 4);
            block.lines[i] = width % TILE == 0 || feature < width ? pairs : uvec2(0);
        } else {
            block.lines[i] = narrowed(load(operand, side.head, position + i, feature));
        }
    }
    stage(turns ? transposed(block) : block, at + place.x * PITCH + place.y / 4, PITCH);
}

void multiply_staged(uint chunk, uint depth) {
    barrier();
    for (uint quad = 0; 4 * quad < depth; quad += K_STEP / 4) {
        Left a;
        Right b[MOST_MATRICES];
        [[unroll]] for (uint i = 0; i < MATRICES; i++) {
            if (i % COLUMN_BLOCKS == 0) load_left(a, row_of(i) * PITCH + quad, PITCH);
            if (i < COLUMN_BLOCKS) load_right(b[i], RIGHT + column_of(i) * PITCH + quad, PITCH);
            uint own = chunk * MOST_MATRICES + i;
            sums[own] = multiply_add(a, b[i % COLUMN_BLOCKS], sums[own]);
        }
    }
    barrier();
}

mat4 dot_products(uint own_operand, Side own, uint other_operand, Side other, uint size) {
    [[unroll]] for (uint i = 0; i < MATRICES; i++) sums[SCORES * MOST_MATRICES + i] = zero_sums();
    for (uint feature = 0; feature < size; feature += TILE) {
        stage_factor(0, own_operand, own, feature, false);
        stage_factor(RIGHT, other_operand, other, feature, false);
        multiply_staged(SCORES, size % TILE == 0 ? TILE : min(TILE, size - feature));
    }
    return chunk_of(SCORES);
}

void put_weights(mat4 weights) {
    stage(block_of(weights), 4 * y * PITCH + x, PITCH);
}

void add_chunk(uint chunk, uint operand, Side other, uint feature) {
    stage_factor(RIGHT, operand, other, feature, true);
    multiply_staged(chunk, TILE);
}

void clear_sums() {
    [[unroll]] for (uint i = 0; i < 8 * MATRICES; i++) sums[i / MATRICES * MOST_MATRICES + i % MATRICES] = zero_sums();
}

// The factors become a matrix of 64 × 16, which loads in the same layout as the sums.
void shrink_sums(vec4 factors) {
    uint at = RIGHT + 2 * gl_LocalInvocationID.x;
    staged[at] = staged[at + 1] = uvec2(floatBitsToUint(factors[x / 4]));
    barrier();
    const uint CHUNKS = (VALUE_SIZE + TILE - 1) / TILE;
    Sums shrink;
    [[unroll]] for (uint step = 0; step < MATRICES * CHUNKS; step++) {
        uint i = step / CHUNKS, own = step % CHUNKS * MOST_MATRICES + i;
        if (step % (CHUNKS * COLUMN_BLOCKS) == 0) load_sums(shrink, RIGHT + row_of(i) * 8, 8);
        sums[own] = multiply_elements(sums[own], shrink);
    }
    barrier();
}

mat4 chunk_of(uint chunk) {
    [[unroll]] for (uint i = 0; i < MATRICES; i++) {
        store_sums(sums[chunk * MOST_MATRICES + i], row_of(i) * PITCH_OF_SUMS + column_of(i) / 2, PITCH_OF_SUMS);
    }
    barrier();
    mat4 block;
    [[unroll]] for (uint i = 0; i < 4; i++) block[i] = four_sums((4 * y + i) * PITCH_OF_SUMS + 2 * x);
    barrier();
    return block;
}
