#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_KHR_shader_subgroup_basic : require

// One token's product, for software drivers with device addresses. Each weight is used once, so the
// loads are all that counts. A load that differs from lane to lane is slow there, and one that all
// lanes share is quick. So they all load the same eight words of a weight's row, and each keeps one.

#define BY_ADDRESS
#include "include/matmul.glsl"

const uint LANES = 8, MOST_BLOCKS = 8;  // The workgroup is one subgroup.
shared vec4 of_lane[LANES * MOST_BLOCKS];

uint own_word(uint vec4_index) {
    uvec4 low = load_vec4(B, vec4_index), high = load_vec4(B, vec4_index + 1);
    uint lane = gl_SubgroupInvocationID;
    uvec4 four = (lane & 4) != 0 ? high : low;
    uvec2 two = (lane & 2) != 0 ? four.zw : four.xy;
    return (lane & 1) != 0 ? two.y : two.x;
}

// A driver may load once more as a loop ends, and nothing checks these addresses. Hence the min().
void main() {
    Tile tile = find_tile(1, 4 * COLUMN_BLOCKS);
    if (is_spare(tile)) return;
    uint lane = gl_SubgroupInvocationID, type = type_of(B), in_a_word = type == FLOAT32 ? 1 : 2;
    uint own_a = line_starts(A, tile, tile.row).x + in_a_word * lane;
    vec4 sums[MOST_BLOCKS];
    [[unroll]] for (uint block = 0; block < COLUMN_BLOCKS; block++) sums[block] = vec4(0);
    [[dont_unroll]] for (uint turn = 0; turn < tile.inner; turn += in_a_word * LANES) {
        uint k = min(turn, inner - in_a_word * LANES);
        vec2 x = uintBitsToFloat(uvec2(word(A, own_a + k), word(A, own_a + k + in_a_word - 1)));
        [[unroll]] for (uint block = 0; block < COLUMN_BLOCKS; block++) {
            uvec4 lines = line_starts(B, tile, tile.column + 4 * block), words;
            [[unroll]] for (uint j = 0; j < 4; j++) words[j] = own_word((lines[j] + k) / (4 * in_a_word));
            uvec4 first = type == FLOAT32 ? words : type == FLOAT16 ? float16_to_bits(words & 0xffffu) : words << 16;
            uvec4 second = type == FLOAT16 ? float16_to_bits(words >> 16) : words & 0xffff0000u;
            sums[block] += x.x * uintBitsToFloat(first);
            if (type != FLOAT32) sums[block] += x.y * uintBitsToFloat(second);
        }
    }

    // Now a lane takes four columns.
    [[unroll]] for (uint block = 0; block < COLUMN_BLOCKS; block++) of_lane[block * LANES + lane] = sums[block];
    barrier();
    if (lane >= COLUMN_BLOCKS) return;
    uint column = tile.column + 4 * lane;
    vec4 total = vec4(0);
    [[unroll]] for (uint i = 0; i < LANES; i++) total += of_lane[lane * LANES + i];
    [[dont_unroll]] for (uint turn = 0; turn < RANK; turn += 4) {
        uint k = min(turn, (RANK - 1) & ~3u);
        mat4 a = load_block(LOW_A, tile, tile.row, k), b = load_block(LOW_B, tile, column, k);
        [[unroll]] for (uint step = 0; step < 4; step++) total += a[step].x * b[step];
    }
    store_row(tile, tile.row, column, total, false);
}
