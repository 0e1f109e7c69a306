// For products whose teams of invocations share the inner axis of four columns. Needs matmul.glsl.

layout(constant_id = 9) const uint TEAM = 1;  // a power of two

const uint TEAMS = gl_WorkGroupSize.x / TEAM, LARGEST_WORKGROUP = 256;
shared vec4 of_invocation[LARGEST_WORKGROUP];

// Between the members of a team, so that neighbouring invocations take neighbouring memory of B.
uint spacing() {
    return vec4_axis(B) == ALONG_OUTER ? TEAMS : 1;
}

uint member() {
    return gl_LocalInvocationID.x / spacing() % TEAM;
}

uint team_column(Tile tile) {
    return tile.column + 4 * (spacing() == 1 ? gl_LocalInvocationID.x / TEAM : gl_LocalInvocationID.x % TEAMS);
}

// This member's share, for four rows.
void add_pair(inout mat4 sums, Tile tile, uint left, uint right, uint length) {
    for (uint k = 4 * member(); k < length; k += 4 * TEAM) {
        mat4 a = load_block(left, tile, tile.row, k), b = load_block(right, tile, team_column(tile), k);
        [[unroll]] for (uint step = 0; step < 4; step++) add_products(sums, a[step], b[step]);
    }
}

void store_team_sums(Tile tile, uint row, vec4 own) {
    uint id = gl_LocalInvocationID.x;
    for (uint distance = TEAM / 2; distance > 0; distance /= 2) {
        of_invocation[id] = own;
        barrier();
        if (member() < distance) own += of_invocation[id + distance * spacing()];
        barrier();
    }
    if (member() == 0) store_row(tile, row, team_column(tile), own, false);
}
