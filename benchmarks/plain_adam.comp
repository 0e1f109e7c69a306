#version 450

// Adam as it is usually first written: one float per invocation, one dispatch per tensor.

layout(local_size_x = 256) in;
layout(binding = 0) restrict buffer Weights { float w[]; };
layout(binding = 1) restrict readonly buffer Gradients { float g[]; };
layout(binding = 2) restrict buffer Moment1 { float m[]; };
layout(binding = 3) restrict buffer Moment2 { float v[]; };
layout(push_constant) uniform Constants {
    uint n;
    float step_size;
    float epsilon;
};

void main() {
    uint i = gl_GlobalInvocationID.y * gl_NumWorkGroups.x * 256 + gl_GlobalInvocationID.x;
    if (i >= n) return;
    float gradient = g[i];
    float mean = 0.9 * m[i] + 0.1 * gradient;
    float square = 0.999 * v[i] + 0.001 * gradient * gradient;
    m[i] = mean;
    v[i] = square;
    w[i] -= step_size * mean / (sqrt(square) + epsilon);
}
