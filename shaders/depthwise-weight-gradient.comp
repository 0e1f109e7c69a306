#version 450
#extension GL_GOOGLE_include_directive : require

// Partial sums for the gradient of a depthwise convolution's weight, of the shape (images,
// channels, taps, parts). An invocation takes one tap of every parts-th four windows.

#include "include/windows.glsl"

const uint TARGET = 0, X = 1, G = 2;

void main() {
    uint index = (first_group + gl_WorkGroupID.x) * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    uint parts = tap_stride, sums = kernel.x * kernel.y * parts, count = windows.x * windows.y;
    uint sum = index % sums, channel = index / sums % channels;
    uvec4 image = uvec4(index / sums / channels);
    if (image.x >= images) return;
    ivec2 tap = ivec2(sum / parts / kernel.y, sum / parts % kernel.y) * dilation;

    uvec4 window = sum % parts * 4 + uvec4(0, 1, 2, 3);
    ivec4 down = ivec4(window / windows.y), across = ivec4(window % windows.y);
    ivec2 jump = ivec2(4 * parts / windows.y, 4 * parts % windows.y);
    vec4 total = vec4(0);
    for (; window.x < count; window += 4 * parts) {
        ivec4 row = start_of(down, 0) + tap.x, column = start_of(across, 1) + tap.y;
        bvec4 inside = both(within(row, size.x), within(column, size.y));
        inside = both(inside, lessThan(window, uvec4(count)));
        vec4 x = four(X, plane(X, image, channel) + row * row_stride + column, inside);
        total += x * four(G, plane(G, image, channel) + window, inside);
        ivec4 carry = ivec4(greaterThanEqual(across + jump.y, windows.yyyy));
        down += jump.x + carry;
        across += jump.y - carry * windows.y;
    }
    float result = (total.x + total.y) + (total.z + total.w);
    target_words[plane(TARGET, image, channel).x + sum] = floatBitsToUint(result);
}
