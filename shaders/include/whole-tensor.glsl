// What update.glsl needs for a rule whose step size depends on the whole tensor.

#include "squares.glsl"

// The sums are those of w², of u² and of 1, over what is not frozen. While measuring there is one
// entry for each chunk. After that there is one for each tensor.
layout(binding = 13, std430) restrict buffer Measures { Squares measures[]; };
layout(binding = 7, std430) restrict buffer RowFactors { float row_factors[]; };
layout(binding = 8, std430) restrict buffer ColumnFactors { float column_factors[]; };

mat3x4 measured = mat3x4(0);
float own_step_size;

void measure(vec4 w, vec4 u, bvec4 counted) {
    measured += mat3x4(mix(vec4(0), w * w, counted), mix(vec4(0), u * u, counted), vec4(counted));
}

void store_measures() {
    Squares total = sum_over_workgroup(Squares(vec4(1) * measured, 0));
    if (gl_LocalInvocationID.x == 0) measures[chunk.partial] = total;
}

void find_step_size() {
    vec3 sums = measures[chunk.slot - 1].sums;
    vec2 sizes = sqrt(sums.xy / max(sums.z, 1.0));
    own_step_size = step_size(scalars, sizes.x, sizes.y);
}

// Those of the row and the column of each element of vec4 i.
void load_factors(uint i, out vec4 by_row, out vec4 by_column) {
    uint first_row = 4 * chunk.states[0], first_column = 4 * chunk.states[1];
    if (chunk.width % 4 == 0) {
        uint at = chunk.start + 4 * i, row = at / chunk.width, column = at - row * chunk.width;
        if (chunk.matrices > 1) column += row / chunk.height * chunk.width;
        by_row = vec4(row_factors[first_row + row]);
        by_column = uintBitsToFloat(from_quad(state_b[(first_column + column) / 4]));
        return;
    }
    uvec4 at = chunk.start + min(4 * i + uvec4(0, 1, 2, 3), chunk.elements - 1);
    uvec4 row = at / chunk.width, column = at - row * chunk.width;
    if (chunk.matrices > 1) column += row / chunk.height * chunk.width;
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        by_row[lane] = row_factors[first_row + row[lane]];
        by_column[lane] = column_factors[first_column + column[lane]];
    }
}
