// A step's hyperparameters and norms, and what they do to a gradient before any rule sees it.
// The including shader defines `struct Scalars`.

#include "table.glsl"
#include "gradients.glsl"
#include "norm.glsl"

// The scalars of the code around the rule, as in _kernels/update/rule.py.
struct CommonScalars {
    float gradient_factor;
    float l2, shrink;
    float root_max_norm, root_max_tensor_norm, max_value;
    float average_rate, start_average;
    float step;
};

struct Hyperparameters {
    CommonScalars around;
    Scalars scalars;
};

layout(binding = 1, std430) restrict readonly buffer Rows { Hyperparameters rows[]; };
layout(binding = 2, std430) restrict readonly buffer Norms { Norm norms[]; };

// What stays the same throughout a workgroup.
Chunk chunk;
CommonScalars around;
Scalars scalars;
float root;  // of the factor that clips to the norms. The factor itself could underflow.

float root_of_clip(float root_limit, uint slot) {
    return norms[slot].root > root_limit ? root_limit / norms[slot].root : 1.0;
}

void load_hyperparameters() {
    around = rows[chunk.row].around;
    scalars = rows[chunk.row].scalars;
    root = 1.0;
    if (CLIP_NORM) root = root_of_clip(around.root_max_norm, 0);
    if (CLIP_TENSOR_NORM) root = min(root, root_of_clip(around.root_max_tensor_norm, chunk.slot));
}

bool is_skipped() {
    if (SKIP_NONFINITE) return norms[0].largest >= INFINITE;
    return false;
}

// Unscaled and clipped.
vec4 load_gradient(uint at) {
    vec4 g = uintBitsToFloat(load_gradient_bits(at)) * around.gradient_factor;
    if (CLIP_NORM || CLIP_TENSOR_NORM) {
        precise vec4 scaled = g * root * root;
        g = scaled;
    }
    // Unlike clamp(), this keeps a NaN.
    if (CLIP_VALUE) g = mix(g, sign(g) * around.max_value, greaterThan(abs(g), vec4(around.max_value)));
    return g;
}
