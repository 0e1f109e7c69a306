// What the kernels that slide a window over images share. A tap is one element of the window. In a
// pair, x is for the vertical axis and y for the horizontal one.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint MODE = 0;
// Four bits for each operand. One that is absent has the type NUMBER.
layout(constant_id = 2) const uint TYPES = 0;
// Gradients divide by these, which is slow unless they are constants.
layout(constant_id = 3) const int STRIDE_DOWN = 1;
layout(constant_id = 4) const int STRIDE_ACROSS = 1;

#include "operands.glsl"
#include "floats.glsl"

// FOLD (col2im) has only a gradient, and its G has a row for each channel and tap.
const uint FOLD = 0, DEPTHWISE = 1, MAX = 2, AVERAGE = 3, ADAPTIVE = 4;

// A uvec4 has one entry for each operand.
layout(push_constant) uniform Constants {
    uint first_group;
    uint images, channels;
    uint share;  // of an invocation: the channels that it takes
    uvec4 offsets, image_strides, channel_strides;
    ivec2 size, windows;  // how many pixels an image has, and how many windows
    ivec2 kernel, padding, dilation;
    uint row_stride;  // between an image's rows
    uint tap_stride;  // between those rows
    uint counts_padding;
    float divisor;  // of an average, or 0 for the number of taps that count
};

// Four neighbours, in row-major order, among the pixels or the windows of all images.
struct Places {
    uint count;  // There may be fewer than four, and then the last is repeated.
    uvec4 image;
    ivec4 row, column;
    uint channel, last_channel;
};

Places own_places(ivec2 grid) {
    uint index = (first_group + gl_WorkGroupID.x) * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    uint total = images * grid.x * grid.y, vec4s = (total + 3) / 4;
    uint first = index % vec4s * 4, channel = index / vec4s * share;
    uvec4 own = min(first + uvec4(0, 1, 2, 3), total - 1);
    uvec4 line = own / grid.y, image = line / grid.x;
    ivec4 row = ivec4(line - image * grid.x), column = ivec4(own - line * grid.y);
    return Places(total - first, image, row, column, channel, min(channel + share, channels) - 1);
}

uvec4 plane(uint operand, uvec4 image, uint channel) {
    return offsets[operand] + image * image_strides[operand] + channel * channel_strides[operand];
}

bvec4 within(ivec4 index, int length) {
    return lessThan(uvec4(index), uvec4(length));
}

bvec4 both(bvec4 a, bvec4 b) {
    return mix(bvec4(false), a, b);
}

// It is 0 where it is not `inside`, and there `at` may be anything.
vec4 four(uint operand, uvec4 at, bvec4 inside) {
    uvec4 bits = load(operand, nibble(TYPES, operand), SCATTERED, mix(uvec4(0), at, inside), false);
    return uintBitsToFloat(mix(uvec4(0), bits, inside));
}

// Half a word takes atomics to write, so 16-bit values go as a whole vec4 where they form one.
void store_places(uvec4 at, uint count, vec4 values) {
    uint type = nibble(TYPES, 0);
    bool is_vec4 = type != FLOAT32 && at == at.x / 4 * 4 + uvec4(0, 1, 2, 3);
    store(type, is_vec4 ? ONE_VEC4 : SCATTERED, at, count, floatBitsToUint(values));
}

vec4 weight(uint operand, uint channel, uint tap) {
    uvec4 at = plane(operand, uvec4(0), channel) + tap;
    return uintBitsToFloat(load(operand, nibble(TYPES, operand), REPEATED, at, false));
}

// Along one axis, where these windows start.
ivec4 start_of(ivec4 window, uint axis) {
    if (MODE == ADAPTIVE) return window * size[axis] / windows[axis];
    return window * (axis == 0 ? STRIDE_DOWN : STRIDE_ACROSS) - padding[axis];
}

// Along one axis, how many of their taps count in an average.
ivec4 length_of(ivec4 window, uint axis) {
    ivec4 start = start_of(window, axis);
    if (MODE == ADAPTIVE) return ((window + 1) * size[axis] - 1) / windows[axis] + 1 - start;
    int margin = counts_padding != 0 ? padding[axis] : 0;
    return min(start + kernel[axis], size[axis] + margin) - max(start, -margin);
}

vec4 divisor_of(ivec4 row, ivec4 column) {
    return divisor != 0.0 ? vec4(divisor) : vec4(length_of(row, 0) * length_of(column, 1));
}
