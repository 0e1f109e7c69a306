// Adam (Kingma and Ba, 2015), with the running maximum of AMSGrad (Reddi et al., 2018).

#include "variant.glsl"

#define STATES 3
const bool AMSGRAD = HAS_STATE2;

struct Scalars {
    float beta1, one_minus_beta1;
    float beta2, one_minus_beta2;
    float step_size;
    float epsilon;
};

void rule(Scalars s, inout vec4 w, vec4 g, inout vec4 m, inout vec4 v, inout vec4 v_max) {
    m = s.beta1 * m + s.one_minus_beta1 * g;
    v = s.beta2 * v + s.one_minus_beta2 * g * g;
    v_max = AMSGRAD ? max(v_max, v) : v;
    w -= s.step_size * (m / (sqrt(v_max) + s.epsilon));
}
