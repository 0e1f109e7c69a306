// Gradients and masks. The including shader defines GRADIENT_ACCESS as readonly or as nothing.

#include "formats.glsl"
#include "wide.glsl"

layout(binding = 3, std430) restrict GRADIENT_ACCESS buffer Gradients { Quad gradients[]; };
layout(binding = 3, std430) restrict GRADIENT_ACCESS buffer Gradients16 { Pair gradients16[]; };
layout(binding = 4, std430) restrict readonly buffer Masks { uint masks[]; };

// As bits, because under fast maths a float is assumed to be finite.
uvec4 load_gradient_bits(uint at) {
    if (GRADIENT_FORMAT == FLOAT32) return from_quad(gradients[at]);
    return widen(from_pair(gradients16[at]), GRADIENT_FORMAT);
}

// A mask has one byte for each element. A tensor without one has an offset past any buffer, so
// that it can share a dispatch with those that have.
const uint UNMASKED = 0x80000000u;

bvec4 load_trained(uint at) {
    if (!HAS_MASK || at >= UNMASKED) return bvec4(true);
    return bvec4(uvec4(masks[at]) & uvec4(0xffu, 0xff00u, 0xff0000u, 0xff000000u));
}
