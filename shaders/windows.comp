#version 450
#extension GL_GOOGLE_include_directive : require

// From images, each window's weighted sum, largest tap or average. An invocation takes four windows.

#include "include/windows.glsl"

const uint TARGET = 0, X = 1, WEIGHT = 2, BIAS = 3;

// Which tap of each window was the largest. It has the target's layout.
layout(binding = 4, std430) writeonly buffer Winners { int winners[]; };

void main() {
    Places own = own_places(windows);
    ivec4 top = start_of(own.row, 0), left = start_of(own.column, 1);
    for (uint channel = own.channel; channel <= own.last_channel; channel++) {
        uvec4 source = plane(X, own.image, channel);
        vec4 result = vec4(0);
        ivec4 winner = ivec4(-1);
        for (int i = 0; i < kernel.x; i++) {
            ivec4 row = top + i * dilation.x;
            for (int j = 0; j < kernel.y; j++) {
                ivec4 column = left + j * dilation.y;
                bvec4 inside = both(within(row, size.x), within(column, size.y));
                if (MODE == ADAPTIVE) {
                    inside = both(inside, lessThan(ivec4(i), length_of(own.row, 0)));
                    inside = both(inside, lessThan(ivec4(j), length_of(own.column, 1)));
                }
                vec4 x = four(X, source + row * row_stride + column, inside);
                int tap = i * kernel.y + j;
                if (MODE == MAX) {  // As in torch: the first of equals, and the last NaN.
                    bvec4 wins = both(greaterThan(x, result), not(is_nan(result)));
                    wins = mix(mix(wins, bvec4(true), is_nan(x)), bvec4(true), lessThan(winner, ivec4(0)));
                    result = mix(result, x, both(wins, inside));
                    winner = mix(winner, ivec4(tap), both(wins, inside));
                } else {
                    result += MODE == DEPTHWISE ? x * weight(WEIGHT, channel, tap) : x;
                }
            }
        }
        uvec4 at = plane(TARGET, own.image, channel) + own.row * windows.y + own.column;
        if (MODE == MAX) {
            result = mix(result, -INFINITY, lessThan(winner, ivec4(0)));
            winners[at.x] = winner.x, winners[at.y] = winner.y;
            winners[at.z] = winner.z, winners[at.w] = winner.w;
        } else if (MODE != DEPTHWISE) {
            result /= divisor_of(own.row, own.column);
        } else if (nibble(TYPES, BIAS) != NUMBER) {
            result += weight(BIAS, channel, 0);
        }
        store_places(at, own.count, result);
    }
}
