#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// The matrix product for few rows or columns, as for one token. Tiles would be mostly empty, and
// too few. So a team of invocations shares the inner axis of one 4 × 4 block of the result.

#include "include/matmul.glsl"

layout(constant_id = 9) const uint TEAM = 1;  // a power of two

const uint LARGEST_WORKGROUP = 256;
shared vec4 of_invocation[LARGEST_WORKGROUP];

void main() {
    // Neighbouring invocations take neighbouring memory of B.
    uint id = gl_LocalInvocationID.x, teams = gl_WorkGroupSize.x / TEAM;
    uint spacing = B_VEC4_AXIS == ALONG_OUTER ? teams : 1;
    uint member = id / spacing % TEAM, team = spacing == 1 ? id / TEAM : id % teams;
    Tile tile = find_tile(4, 4 * teams);
    uint column = tile.column + 4 * team;

    mat4 sums = mat4(0);
    for (uint k = 4 * member; k < inner; k += 4 * TEAM) {
        mat4 a = load_block(A, tile.starts[A], tile.row, k);
        mat4 b = load_block(B, tile.starts[B], column, k);
        [[unroll]] for (uint step = 0; step < 4; step++) add_products(sums, a[step], b[step]);
    }
    for (uint i = 0; i < min(4, rows - tile.row); i++) {
        vec4 own = i == 0 ? sums[0] : i == 1 ? sums[1] : i == 2 ? sums[2] : sums[3];
        for (uint distance = TEAM / 2; distance > 0; distance /= 2) {
            of_invocation[id] = own;
            barrier();
            if (member < distance) own += of_invocation[id + distance * spacing];
            barrier();
        }
        if (member == 0) store_row(tile.starts, tile.row + i, column, own, resumes != 0);
    }
}
