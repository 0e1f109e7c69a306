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
