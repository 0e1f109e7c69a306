// The matrices of cooperative.glsl, on a device's matrix units.

#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require

#ifdef OF_BFLOAT16
#extension GL_EXT_bfloat16 : require
#define Factor bfloat16_t
#else
#define Factor float16_t
#endif

#define Left coopmat<Factor, gl_ScopeSubgroup, M, K_STEP, gl_MatrixUseA>
#define Right coopmat<Factor, gl_ScopeSubgroup, K_STEP, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

#define own_subgroup() gl_SubgroupID
#define own_lane() gl_SubgroupInvocationID
#define barrier_for_lanes() subgroupBarrier()

#define zero_sums() Sums(0.0)
#define multiply_add(left, right, sums) coopMatMulAdd(left, right, sums)
#define multiply_elements(a, b) ((a) * (b))

#define load_left(left, at, pitch) coopMatLoad(left, staged, at, pitch, gl_CooperativeMatrixLayoutRowMajor)
#define load_right(right, at, pitch) coopMatLoad(right, staged, at, pitch, gl_CooperativeMatrixLayoutColumnMajor)
#define load_sums(sums, at, pitch) coopMatLoad(sums, staged, at, pitch, gl_CooperativeMatrixLayoutRowMajor)
#define store_sums(sums, at, pitch) coopMatStore(sums, staged, at, pitch, gl_CooperativeMatrixLayoutRowMajor)
