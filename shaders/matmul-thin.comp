#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// The matrix product for few rows or columns, as for one token. Tiles would be mostly empty, and
// too few. So a team of invocations shares the inner axis of one 4 × 4 block of the result.

#include "include/matmul.glsl"
#include "include/teams.glsl"

void main() {
    Tile tile = find_tile(4, 4 * TEAMS);
    if (is_spare(tile)) return;
    mat4 sums = mat4(0);
    if (RANK > 0) add_pair(sums, tile, LOW_A, LOW_B, RANK);
    add_pair(sums, tile, A, B, tile.inner);
    for (uint i = 0; i < min(4, rows - tile.row); i++) {
        store_team_sums(tile, tile.row + i, i == 0 ? sums[0] : i == 1 ? sums[1] : i == 2 ? sums[2] : sums[3]);
    }
}
