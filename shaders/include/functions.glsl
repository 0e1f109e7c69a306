// The functions of elementwise.comp. Each case has a `Function` in Python, of that number and name.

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

// log(1 + eˣ). Vulkan's log() is exact near 1 only to an absolute error, so there it is a series.
vec4 softplus(vec4 x) {
    vec4 small = exponential(-abs(x)), t = small / (2.0 + small), s = t * t;
    vec4 tail = 1.0 / 7 + s * (1.0 / 9 + s * (1.0 / 11 + s * (1.0 / 13)));
    return max(x, 0.0) + 2.0 * t * (1.0 + s * (1.0 / 3 + s * (0.2 + s * tail)));
}

// Vulkan's log() is exact near 1 only to an absolute error, so there it is a series.
vec4 log_of_one_plus(vec4 x) {
    vec4 t = x / (x + 2.0), s = t * t;
    vec4 series = 2.0 * t * (1.0 + s * (1.0 / 3 + s * (0.2 + s * (1.0 / 7))));
    return mix(logarithm(1.0 + x), series, lessThan(abs(x), vec4(0.25)));
}

// Vulkan's atan() may be off by 4,096 units. This is the series of an angle that is halved twice.
vec4 angle_of(vec4 y, vec4 x) {
    vec4 small = min(abs(y), abs(x)), large = max(abs(y), abs(x));
    vec4 t = mix(small / large, sign(small), equal(small, large));
    t /= 1.0 + sqrt(1.0 + t * t);
    t /= 1.0 + sqrt(1.0 + t * t);
    vec4 s = t * t, angle = 4.0 * t * (1.0 - s * (1.0 / 3 - s * (0.2 - s * (1.0 / 7 - s / 9.0))));
    angle = mix(angle, 1.57079633 - angle, greaterThan(abs(y), abs(x)));
    angle = mix(angle, 3.14159265 - angle, lessThan(floatBitsToInt(x), ivec4(0)));
    return keeping_nans(mix(angle, -angle, lessThan(floatBitsToInt(y), ivec4(0))), x, y);
}

vec4 binary_cross_entropy(vec4 logit, vec4 target, vec4 positive_weight) {
    return (1.0 - target) * softplus(logit) + positive_weight * target * softplus(-logit);
}

// The normal distribution's integral, from formula 7.1.26 of Abramowitz and Stegun.
vec4 normal_below(vec4 x) {
    vec4 t = 1.0 / (1.0 + 0.23164189 * abs(x));
    vec4 series = 1.42141374 + t * (-1.45315203 + t * 1.06140543);
    vec4 tail = 0.5 * t * (0.25482959 + t * (-0.28449674 + t * series)) * exponential(-0.5 * x * x);
    return mix(1.0 - tail, tail, lessThan(x, vec4(0)));
}

// Near 0 the formula above has too few correct digits, and the series takes over.
vec4 error_function(vec4 x) {
    vec4 s = x * x;
    vec4 tail = 0.11283792 - s * (0.02686617 - s * (0.00522398 - s * 0.00085483));
    vec4 series = x * (1.12837917 - s * (0.37612639 - s * tail));
    vec4 formula = sign(x) * (1.0 - 2.0 * normal_below(-1.41421356 * abs(x)));
    return keeping_nans(mix(formula, series, lessThan(s, vec4(0.25))), x, x);
}

const float DENSITY_AT_0 = 0.39894228;
const float GELU_LINEAR = 1.59576912, GELU_CUBIC = 0.07135482;

vec4 gelu_slope(vec4 x) {
    return normal_below(x) + x * DENSITY_AT_0 * exponential(-0.5 * x * x);
}

bvec4 random_below(uvec4 counter, uvec4 key, uvec4 limit) {
    return lessThan(random_bits(counter, key) >> 8, limit);
}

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
    case 1: return a + b;  // ADD
    case 2: return a - b;  // SUBTRACT
    case 3: return a * b;  // MULTIPLY
    case 4: return -a;  // NEGATIVE
    case 5: return abs(a);  // ABS
    case 6: return keeping_nans(max(a, b), a, b);  // MAXIMUM
    case 7: return keeping_nans(min(a, b), a, b);  // MINIMUM
    case 8: return if_ordered(equal(a, b), a, b);  // EQUAL
    case 9: return 1.0 - if_ordered(equal(a, b), a, b);  // NOT_EQUAL
    case 10: return if_ordered(lessThan(a, b), a, b);  // LESS
    case 11: return if_ordered(lessThanEqual(a, b), a, b);  // LESS_EQUAL
    case 12: return mix(c, b, bvec4(floatBitsToUint(a) & MAGNITUDE));  // WHERE
    case 13: return mix(if_ordered(equal(a, b), a, b), vec4(1), is_nan(a));  // IS_EXTREME
    case 15: return a / b;  // DIVIDE
    case 16: return power(a, b);  // POWER
    case 17: return sign(a);  // SIGN
    case 18: return exponential(a);  // EXP
    case 19: return logarithm(a);  // LOG
    case 20: return mix(sqrt(a), NAN, lessThan(a, vec4(0)));  // SQRT
    case 21: return sin(a);  // SIN
    case 22: return cos(a);  // COS
    case 23: return hyperbolic_tangent(a);  // TANH
    case 24: return sigmoid(a);  // SIGMOID
    case 25: return keeping_nans(max(a, 0.0), a, a);  // RELU
    case 26: return a * normal_below(a);  // GELU
    case 27: return a * gelu_gate(a);  // GELU_TANH
    case 28: return a * (1.0 - b * b);  // TANH_GRADIENT
    case 29: return a * b * (1.0 - b);  // SIGMOID_GRADIENT
    case 30: return mix(vec4(0), a, bvec4(floatBitsToUint(b) & MAGNITUDE));  // RELU_GRADIENT
    case 31: return a * gelu_slope(b);  // GELU_GRADIENT
    case 32: return a * gelu_tanh_slope(b);  // GELU_TANH_GRADIENT
    case 33: return a * b + c;  // MULTIPLY_ADD
    case 34: return difference(a, b) * c;  // DIFFERENCE_TIMES
    case 35: return difference(a, b) * difference(a, b);  // SQUARED_DIFFERENCE
    case 36: return exponential(difference(a, b)) / c;  // EXP_OF_DIFFERENCE_OVER
    case 37: return difference(a, b) - logarithm(c);  // DIFFERENCE_MINUS_LOG
    case 38: return inversesqrt(a + b);  // INVERSE_ROOT_OF_SUM
    case 39: return mix(1.0 / sqrt(a), NAN, lessThan(a, vec4(0)));  // RSQRT
    case 40: return error_function(a);  // ERF
    case 43: return a * sigmoid(a) * b;  // SILU_TIMES
    case 44: return a * sigmoid(b) * (1.0 + b * sigmoid(-b)) * c;  // SILU_GRADIENT
    case 45: return binary_cross_entropy(a, b, c);  // BINARY_CROSS_ENTROPY
    case 46: return (1.0 - b) * sigmoid(a) - c * b * sigmoid(-a);  // BINARY_CROSS_ENTROPY_SLOPE
    case 47: return floor(a);  // FLOOR
    case 48: return roundEven(a);  // ROUND
    case 49: return softplus(a);  // SOFTPLUS
    case 50: return mix(a, vec4(0), bvec4(if_ordered(lessThanEqual(b, c), b, c)));  // THRESHOLD_GRADIENT
    case 51: return log_of_one_plus(a);  // LOG1P
    case 52: return hyperbolic_tangent(0.5 * a) * (exponential(a) + 1.0);  // EXPM1
    case 53: return angle_of(a, b);  // ATAN2
    default: return a;
    }
}

ivec4 floor_divide(ivec4 a, ivec4 b) {
    ivec4 towards_zero = a / b;
    return towards_zero - ivec4(notEqual(towards_zero * b, a)) * ivec4(lessThan(a ^ b, ivec4(0)));
}

ivec4 integer_function(ivec4 a, ivec4 b, ivec4 c) {
    switch (FUNCTION) {
    case 1: return a + b;  // ADD
    case 2: return a - b;  // SUBTRACT
    case 3: return a * b;  // MULTIPLY
    case 4: return -a;  // NEGATIVE
    case 5: return abs(a);  // ABS
    case 6: return max(a, b);  // MAXIMUM
    case 7: return min(a, b);  // MINIMUM
    case 8: return ivec4(equal(a, b));  // EQUAL
    case 9: return ivec4(notEqual(a, b));  // NOT_EQUAL
    case 10: return ivec4(lessThan(a, b));  // LESS
    case 11: return ivec4(lessThanEqual(a, b));  // LESS_EQUAL
    case 12: return mix(c, b, bvec4(a));  // WHERE
    case 13: return ivec4(equal(a, b));  // IS_EXTREME
    case 14: return ivec4(random_below(uvec4(a), uvec4(b), uvec4(c)));  // RANDOM_BELOW
    case 41: return a & b;  // BITWISE_AND
    case 42: return a | b;  // BITWISE_OR
    case 60: return floor_divide(a, b);  // FLOOR_DIVIDE
    case 61: return ivec4(random_bits(uvec4(a), uvec4(b)) >> 8);  // RANDOM_24_BITS
    default: return a;
    }
}
