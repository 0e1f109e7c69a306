#version 450
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

// Nothing but products on the matrix units, in registers: the most that a device gives through
// Vulkan. A workgroup is one subgroup, and makes eight products a turn.

layout(local_size_x = LANES) in;
layout(binding = 0) readonly buffer Factors { uvec4 factors[]; };
layout(binding = 1) writeonly buffer Results { float results[]; };
layout(push_constant) uniform Constants { uint turns; };

#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

void main() {
    coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> a;
    coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> b;
    coopMatLoad(a, factors, 0, K / 8, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(b, factors, 0, K / 8, gl_CooperativeMatrixLayoutColumnMajor);
    Sums sums[8];
    [[unroll]] for (uint i = 0; i < 8; i++) sums[i] = Sums(float(i));
    for (uint turn = 0; turn < turns; turn++) {
        [[unroll]] for (uint i = 0; i < 8; i++) sums[i] = coopMatMulAdd(a, b, sums[i]);
    }
    [[unroll]] for (uint i = 1; i < 8; i++) sums[0] += sums[i];
    coopMatStore(sums[0], results, gl_WorkGroupID.x * M * N, N, gl_CooperativeMatrixLayoutRowMajor);
}
