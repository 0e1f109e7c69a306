// Built-in functions, mended where Vulkan leaves their results open. Needs formats.glsl.

#define NAN uintBitsToFloat(uvec4(0x7fc00000u))
#define INFINITY uintBitsToFloat(uvec4(INFINITE))

// By its bits, because under fast maths a float is assumed to be finite.
bvec4 is_nan(vec4 x) {
    return greaterThan(floatBitsToUint(x) & MAGNITUDE, uvec4(INFINITE));
}

vec4 keeping_nans(vec4 result, vec4 a, vec4 b) {
    return mix(mix(result, a, is_nan(a)), b, is_nan(b));
}

// Distributing a later factor over this would cancel digits.
vec4 difference(vec4 a, vec4 b) {
    precise vec4 result = a - b;
    return result;
}

vec4 exponential(vec4 x) {
    vec4 result = mix(exp(x), vec4(0), lessThan(x, vec4(-87.3)));
    return keeping_nans(mix(result, INFINITY, greaterThan(x, vec4(88.72))), x, x);
}

vec4 logarithm(vec4 x) {
    vec4 result = mix(log(x), x, greaterThanEqual(floatBitsToUint(x) & MAGNITUDE, uvec4(INFINITE)));
    return mix(mix(result, -INFINITY, equal(x, vec4(0))), NAN, lessThan(x, vec4(0)));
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
