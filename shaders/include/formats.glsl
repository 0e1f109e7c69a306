// 16-bit floats in integer arithmetic. It needs no device feature, and unlike packHalf2x16 it
// rounds alike on every driver and keeps subnormal values.

#include "types.glsl"

const uint MAGNITUDE = 0x7fffffffu;
const uint INFINITE = 0x7f800000u;
const uint FLOAT16_BIAS = 112u << 23;  // between the two formats' exponents
const float FLOAT16_STEPS = 16777216.0;  // subnormal steps in 1.0

uvec4 float16_to_bits(uvec4 halves) {
    uvec4 magnitude = halves & 0x7fffu;
    uvec4 bits = (magnitude << 13) + FLOAT16_BIAS;
    uvec4 subnormal = floatBitsToUint(vec4(magnitude) * (1.0 / FLOAT16_STEPS));
    bits = mix(bits, subnormal, lessThan(magnitude, uvec4(0x400u)));
    bits = mix(bits, bits | INFINITE, greaterThanEqual(magnitude, uvec4(0x7c00u)));
    return bits | (halves & 0x8000u) << 16;
}

// Drops the low bits. Stochastic rounding first adds the top bits of the noise, so that a value goes
// up as often as its remainder says. Otherwise it goes to the nearest, with ties to even.
uvec4 round_off(uvec4 bits, uint count, bool stochastic, uvec4 noise) {
    uvec4 added = stochastic ? noise >> 32 - count : (1u << count - 1) - 1 + (bits >> count & 1u);
    return bits + added >> count;
}

uvec4 bits_to_float16(uvec4 bits, bool stochastic, uvec4 noise) {
    uvec4 magnitude = bits & MAGNITUDE;
    uvec4 halves = min(round_off(magnitude - FLOAT16_BIAS, 13, stochastic, noise), 0x7c00u);
    uvec4 smallest_normal = uvec4(FLOAT16_BIAS + (1u << 23));
    vec4 steps = uintBitsToFloat(min(magnitude, smallest_normal)) * FLOAT16_STEPS;
    uvec4 subnormal = stochastic
        ? round_off(uvec4(steps * 1048576.0), 20, true, noise) : uvec4(roundEven(steps));
    halves = mix(halves, subnormal, lessThan(magnitude, smallest_normal));
    halves = mix(halves, uvec4(0x7e00u), greaterThan(magnitude, uvec4(INFINITE)));
    return halves | bits >> 16 & 0x8000u;
}

uvec4 bits_to_bfloat16(uvec4 bits, bool stochastic, uvec4 noise) {
    uvec4 halves = round_off(bits, 16, stochastic, noise);
    return mix(halves, uvec4(0x7fc0u), greaterThan(bits & MAGNITUDE, uvec4(INFINITE)));
}

// To the nearest values that the format has, in fewer instructions than there and back would take.
vec4 rounded(vec4 values, uint format) {
    uvec4 bits = floatBitsToUint(values), magnitude = bits & MAGNITUDE, nearest = magnitude;
    if (format == BFLOAT16) nearest = round_off(magnitude, 16, false, uvec4(0)) << 16;
    if (format == FLOAT16) {
        vec4 subnormal = roundEven(abs(values) * FLOAT16_STEPS) * (1.0 / FLOAT16_STEPS);
        nearest = round_off(magnitude, 13, false, uvec4(0)) << 13;
        nearest = mix(nearest, floatBitsToUint(subnormal), lessThan(magnitude, uvec4(FLOAT16_BIAS + (1u << 23))));
        nearest = mix(nearest, uvec4(INFINITE), greaterThanEqual(nearest, uvec4(FLOAT16_BIAS + (31u << 23))));
    }
    nearest = mix(nearest, magnitude, greaterThan(magnitude, uvec4(INFINITE)));
    return format == FLOAT32 ? values : uintBitsToFloat(nearest | bits & ~MAGNITUDE);
}

// Four 16-bit floats as the bits of four float32 values.
uvec4 widen(uvec2 pairs, uint format) {
    uvec4 halves = pairs.xxyy >> uvec4(0, 16, 0, 16) & 0xffffu;
    return format == FLOAT16 ? float16_to_bits(halves) : halves << 16;
}

// Element `at` of an array of 16-bit floats, from the word that holds it.
float widen_one(uint word, uint at, uint format) {
    return uintBitsToFloat(widen(uvec2(word >> at % 2 * 16), format).x);
}

uvec2 narrow(uvec4 bits, uint format, bool stochastic, uvec4 noise) {
    uvec4 halves = format == FLOAT16
        ? bits_to_float16(bits, stochastic, noise) : bits_to_bfloat16(bits, stochastic, noise);
    return halves.xz | halves.yw << 16;
}
