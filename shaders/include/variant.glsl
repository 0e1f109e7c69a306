// What a pipeline is specialized for. The driver compiles away whatever is switched off.

#ifdef WIDE
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#endif

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint GRADIENT_FORMAT = 0;
layout(constant_id = 2) const bool HAS_MASK = true;
layout(constant_id = 3) const uint ROW_FLOATS = 1;
layout(constant_id = 4) const uint WEIGHT_FORMAT = 0;
layout(constant_id = 5) const bool CLEAR_GRADIENT = true;
layout(constant_id = 6) const bool CLIP_NORM = true;
layout(constant_id = 7) const bool CLIP_TENSOR_NORM = true;
layout(constant_id = 8) const bool CLIP_VALUE = true;
layout(constant_id = 9) const bool SKIP_NONFINITE = true;
layout(constant_id = 10) const bool BARE_NORMS = true;
layout(constant_id = 11) const bool HAS_AVERAGE = true;
layout(constant_id = 12) const bool HAS_STATE0 = true;
layout(constant_id = 13) const bool HAS_STATE1 = true;
layout(constant_id = 14) const bool HAS_STATE2 = true;
layout(constant_id = 15) const uint STATE_FORMATS = 0;  // four bits for each
layout(constant_id = 16) const bool STOCHASTIC = true;  // rounding of 16-bit weights
layout(constant_id = 17) const bool FACTORED = true;  // Two states are by row and by column.
layout(constant_id = 18) const uint STAGE = 0;  // of a shader that has several

const uint MEASURING = 1;  // the stage before the update of a whole-tensor rule
const uint LARGEST_WORKGROUP = 256;
