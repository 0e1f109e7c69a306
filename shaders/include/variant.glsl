// What a pipeline is specialized for. The driver compiles away whatever is switched off.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint WEIGHT_FORMAT = 0;
layout(constant_id = 2) const uint GRADIENT_FORMAT = 0;
layout(constant_id = 3) const bool CLEAR_GRADIENT = false;
layout(constant_id = 4) const bool HAS_STATE0 = true;
layout(constant_id = 5) const bool HAS_STATE1 = true;
layout(constant_id = 6) const bool HAS_STATE2 = true;
