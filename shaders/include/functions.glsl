// The functions of elementwise.comp. _maths.py numbers them, and cpu/functions.py has their twins.

const uint COPY = 0, ADD = 1, SUBTRACT = 2, MULTIPLY = 3, NEGATIVE = 4, ABS = 5, MAXIMUM = 6,
    MINIMUM = 7, EQUAL = 8, NOT_EQUAL = 9, LESS = 10, LESS_EQUAL = 11, WHERE = 12, IS_PEAK = 13,
    RANDOM_BELOW = 14, DIVIDE = 15, POWER = 16, SIGN = 17, EXP = 18, LOG = 19, SQRT = 20, SIN = 21,
    COS = 22, TANH = 23, SIGMOID = 24, RELU = 25, GELU = 26, GELU_TANH = 27, TANH_GRADIENT = 28,
    SIGMOID_GRADIENT = 29, RELU_GRADIENT = 30, GELU_GRADIENT = 31, GELU_TANH_GRADIENT = 32,
    MULTIPLY_ADD = 33, DIFFERENCE_TIMES = 34, SQUARED_DIFFERENCE = 35, EXP_OF_DIFFERENCE_OVER = 36,
    DIFFERENCE_MINUS_LOG = 37, INVERSE_ROOT_OF_SUM = 38;

#include "floats.glsl"
#include "random.glsl"

// pow() is undefined for a negative base, and for 0 to the power of 0 or less. It is also inexact
// where it need not be, so small whole exponents are multiplied out.
vec4 power(vec4 base, vec4 exponent) {
    vec4 result = exponential(exponent * logarithm(abs(base)));
    vec4 sign = mix(vec4(-1), vec4(1), equal(fract(0.5 * exponent), vec4(0)));
    bvec4 whole = equal(fract(exponent), vec4(0));
    result = mix(result, mix(NAN, sign * result, whole), lessThan(base, vec4(0)));

    uvec4 count = uvec4(clamp(exponent, 0.0, 16.0));
    vec4 product = vec4(1), square = base;
    for (uint bit = 1; bit < 16; bit *= 2) {
        product = mix(product, product * square, bvec4(count & bit));
        square *= square;
    }
    result = mix(result, product, equal(exponent, vec4(count & 15u)));
    return mix(result, vec4(1), equal(base, vec4(1)));
}

vec4 sigmoid(vec4 x) {
    vec4 small = exponential(-abs(x));
    return mix(vec4(1), small, lessThan(x, vec4(0))) / (1.0 + small);
}

// Some drivers' tanh() overflows for large arguments, and most lose digits near 0.
vec4 hyperbolic_tangent(vec4 x) {
    vec4 small = exponential(-2.0 * abs(x)), square = x * x;
    vec4 series = x * (1.0 - square * (1.0 / 3 - square * (2.0 / 15 - square * (17.0 / 315))));
    return mix(sign(x) * (1.0 - small) / (1.0 + small), series, lessThan(square, vec4(0.03)));
}

// The normal distribution's integral, from formula 7.1.26 of Abramowitz and Stegun.
vec4 normal_below(vec4 x) {
    vec4 t = 1.0 / (1.0 + 0.23164189 * abs(x));
    vec4 series = 1.42141374 + t * (-1.45315203 + t * 1.06140543);
    vec4 tail = 0.5 * t * (0.25482959 + t * (-0.28449674 + t * series)) * exponential(-0.5 * x * x);
    return mix(1.0 - tail, tail, lessThan(x, vec4(0)));
}

const float NORMAL_PEAK = 0.39894228;
const float GELU_LINEAR = 1.59576912, GELU_CUBIC = 0.07135482;

vec4 gelu_gate(vec4 x) {
    return sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
}

vec4 gelu_tanh_slope(vec4 x) {
    vec4 gate = gelu_gate(x);
    return gate + x * gate * (1.0 - gate) * (GELU_LINEAR + 3.0 * GELU_CUBIC * x * x);
}

// A comparison is false with a NaN, also where the compiler assumes that there is none.
vec4 if_ordered(bvec4 holds, vec4 a, vec4 b) {
    return mix(mix(vec4(holds), vec4(0), is_nan(a)), vec4(0), is_nan(b));
}

// In a gradient, `a` is the gradient of the result, and `b` the result or else the input.
vec4 float_function(vec4 a, vec4 b, vec4 c) {
    switch (FUNCTION) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case NEGATIVE: return -a;
    case ABS: return abs(a);
    case MAXIMUM: return keeping_nans(max(a, b), a, b);
    case MINIMUM: return keeping_nans(min(a, b), a, b);
    case EQUAL: return if_ordered(equal(a, b), a, b);
    case NOT_EQUAL: return 1.0 - if_ordered(equal(a, b), a, b);
    case LESS: return if_ordered(lessThan(a, b), a, b);
    case LESS_EQUAL: return if_ordered(lessThanEqual(a, b), a, b);
    case WHERE: return mix(c, b, bvec4(floatBitsToUint(a) & MAGNITUDE));
    case IS_PEAK: return mix(if_ordered(equal(a, b), a, b), vec4(1), is_nan(a));
    case DIVIDE: return a / b;
    case POWER: return power(a, b);
    case SIGN: return sign(a);
    case EXP: return exponential(a);
    case LOG: return logarithm(a);
    case SQRT: return mix(sqrt(a), NAN, lessThan(a, vec4(0)));
    case SIN: return sin(a);
    case COS: return cos(a);
    case TANH: return hyperbolic_tangent(a);
    case SIGMOID: return sigmoid(a);
    case RELU: return keeping_nans(max(a, 0.0), a, a);
    case GELU: return a * normal_below(a);
    case GELU_TANH: return a * gelu_gate(a);
    case TANH_GRADIENT: return a * (1.0 - b * b);
    case SIGMOID_GRADIENT: return a * b * (1.0 - b);
    case RELU_GRADIENT: return mix(vec4(0), a, bvec4(floatBitsToUint(b) & MAGNITUDE));
    case GELU_GRADIENT: return a * (normal_below(b) + b * NORMAL_PEAK * exponential(-0.5 * b * b));
    case GELU_TANH_GRADIENT: return a * gelu_tanh_slope(b);
    case MULTIPLY_ADD: return a * b + c;
    case DIFFERENCE_TIMES: return difference(a, b) * c;
    case SQUARED_DIFFERENCE: return difference(a, b) * difference(a, b);
    case EXP_OF_DIFFERENCE_OVER: return exponential(difference(a, b)) / c;
    case DIFFERENCE_MINUS_LOG: return difference(a, b) - logarithm(c);
    case INVERSE_ROOT_OF_SUM: return inversesqrt(a + b);
    default: return a;
    }
}

ivec4 integer_function(ivec4 a, ivec4 b, ivec4 c) {
    switch (FUNCTION) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case NEGATIVE: return -a;
    case ABS: return abs(a);
    case MAXIMUM: return max(a, b);
    case MINIMUM: return min(a, b);
    case EQUAL: case IS_PEAK: return ivec4(equal(a, b));
    case NOT_EQUAL: return ivec4(notEqual(a, b));
    case LESS: return ivec4(lessThan(a, b));
    case LESS_EQUAL: return ivec4(lessThanEqual(a, b));
    case WHERE: return mix(c, b, bvec4(a));
    case RANDOM_BELOW: return ivec4(lessThan(random_bits(uvec4(a), uvec4(b)) >> 8, uvec4(c)));
    default: return a;
    }
}
