#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// The product of one token and an nf4 weight, whose rows start at whole words. An invocation takes
// a word of codes from each of four rows, and applies the scales to the sums rather than the weights.

#include "include/matmul.glsl"
#include "include/teams.glsl"
#include "include/nf4-table.glsl"

void main() {
    fill_nf4_table();
    Tile tile = find_tile(1, 4 * TEAMS);
    if (is_spare(tile)) return;
    mat4 sums = mat4(0);
    if (RANK > 0) add_pair(sums, tile, LOW_A, LOW_B, RANK);

    uint type = type_of(B);
    uvec4 lines = line_starts(B, tile, team_column(tile));
    for (uint k = 8 * member(); k < tile.inner; k += 8 * TEAM) {
        uvec4 at = lines + k, codes = four_words(B, nf4_code_words(type, at));
        vec4 scales = nf4_scales(type, four_words(B, nf4_scale_words(type, at)), at), products = vec4(0);
        [[unroll]] for (uint part = 0; part < 2; part++) {
            vec4 x = transpose(load_block(A, tile, tile.row, k + 4 * part))[0];
            [[unroll]] for (uint j = 0; j < 4; j++) products[j] += dot(x, looked_up(codes[j] >> 16 * part));
        }
        sums[0] = fma(products, scales, sums[0]);
    }
    store_team_sums(tile, tile.row, sums[0]);
}
