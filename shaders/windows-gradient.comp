#version 450
#extension GL_GOOGLE_include_directive : require

// The images' gradient, for each mode of windows.comp. An invocation takes four pixels, and
// gathers from the windows that cover them. So it needs no atomics, and adds in a fixed order.

#include "include/windows.glsl"

// TOTAL is what the images have got of their gradient so far. It has the target's strides.
const uint TARGET = 0, G = 1, WEIGHT = 2, WINNERS = 2, TOTAL = 3;

// Along one axis, one of the windows that may cover each pixel.
struct Cover {
    ivec4 window, tap;
    bvec4 exists;
};

// Without dilation, only every stride-th tap can fall on a given pixel.
int spacing(uint axis) {
    return dilation[axis] > 1 ? 1 : axis == 0 ? STRIDE_DOWN : STRIDE_ACROSS;
}

Cover cover(ivec4 pixel, int turn, uint axis) {
    if (MODE == ADAPTIVE) {
        ivec4 window = pixel * windows[axis] / size[axis] + turn;
        return Cover(window, ivec4(0), lessThan(window * size[axis], (pixel + 1) * windows[axis]));
    }
    uint stride = axis == 0 ? STRIDE_DOWN : STRIDE_ACROSS;
    ivec4 padded = pixel + padding[axis];
    ivec4 tap = turn + (dilation[axis] > 1 ? ivec4(0) : ivec4(uvec4(padded) % stride));
    ivec4 start = padded - tap * dilation[axis], window = ivec4(uvec4(start) / stride);
    bvec4 exists = both(within(tap, kernel[axis]), within(window, windows[axis]));
    return Cover(window, tap, both(exists, equal(uvec4(start) % stride, uvec4(0))));
}

void main() {
    Places own = own_places(size);
    for (uint channel = own.channel; channel <= own.last_channel; channel++) {
        uvec4 source = plane(G, own.image, channel);
        vec4 sum = vec4(0);
        for (int i = 0; i < kernel.x; i += spacing(0)) {
            Cover down = cover(own.row, i, 0);
            for (int j = 0; j < kernel.y; j += spacing(1)) {
                Cover across = cover(own.column, j, 1);
                bvec4 exists = both(down.exists, across.exists);
                uvec4 window = down.window * windows.y + across.window;
                uvec4 tap = down.tap * kernel.y + across.tap;
                vec4 g = four(G, source + window + tap * tap_stride, exists);
                if (MODE == DEPTHWISE) {
                    g *= four(WEIGHT, plane(WEIGHT, uvec4(0), channel) + tap, exists);
                } else if (MODE == MAX) {
                    uvec4 at = mix(uvec4(0), plane(WINNERS, own.image, channel) + window, exists);
                    g = mix(vec4(0), g, equal(load(WINNERS, INT32, SCATTERED, at, true), tap));
                } else if (MODE != FOLD) {
                    g /= mix(vec4(1), divisor_of(down.window, across.window), exists);
                }
                sum += g;
            }
        }
        uvec4 pixel = own.row * row_stride + own.column;
        if (nibble(TYPES, TOTAL) != NUMBER) {
            sum += four(TOTAL, plane(TOTAL, own.image, channel) + pixel, bvec4(true));
        }
        uvec4 at = plane(TARGET, own.image, channel) + pixel;
        store_places(at, own.count, sum);
    }
}
