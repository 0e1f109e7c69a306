// What the matrix products share. All work on blocks of 4 × 4, which registers transpose for
// free, so an operand gets 16-byte loads whichever way it lies.

layout(local_size_x_id = 0) in;
// An invocation's share of the result, in blocks.
layout(constant_id = 1) const uint ROW_BLOCKS = 1;
layout(constant_id = 2) const uint COLUMN_BLOCKS = 1;
layout(constant_id = 3) const uint A_VEC4_AXIS = 0;
layout(constant_id = 4) const uint B_VEC4_AXIS = 0;
layout(constant_id = 5) const bool TARGET_VEC4S = false;
layout(constant_id = 6) const bool RAGGED = true;  // whether the last step passes the inner end
layout(constant_id = 7) const uint TERMS = 2;  // none, the bias, or that and the residual
layout(constant_id = 8) const uint TYPES = 0;  // four bits for each operand

#include "formats.glsl"
#include "nf4.glsl"

// The axis along which an operand has whole, aligned vec4s. Outer means A's rows or B's columns.
const uint NOWHERE = 0, ALONG_INNER = 1, ALONG_OUTER = 2;
const uint TARGET = 0, A = 1, B = 2, BIAS = 3;

layout(binding = 0, std430) buffer Target { float target_words[]; };
layout(binding = 0, std430) buffer TargetVec4s { vec4 target_vec4s[]; };
layout(binding = 1, std430) readonly buffer Left { uint a_words[]; };
layout(binding = 1, std430) readonly buffer LeftPairs { uvec2 a_pairs[]; };
layout(binding = 1, std430) readonly buffer LeftVec4s { vec4 a_vec4s[]; };
layout(binding = 2, std430) readonly buffer Right { uint b_words[]; };
layout(binding = 2, std430) readonly buffer RightPairs { uvec2 b_pairs[]; };
layout(binding = 2, std430) readonly buffer RightVec4s { vec4 b_vec4s[]; };
layout(binding = 3, std430) readonly buffer Bias { uint bias_words[]; };
layout(binding = 4, std430) readonly buffer Residual { float residuals[]; };  // with the target's strides

// A vector has one entry for each operand.
layout(push_constant) uniform Constants {
    uint first_group;
    uint batch1_length, rows, columns, inner;
    float scale;
    uint resumes;  // from the target, where an earlier part of the inner axis left its result
    uint residual_shift;  // from an element of the target to its own of the residual
    uvec4 offsets, batch0_strides, batch1_strides, row_strides, column_strides, inner_strides;
#ifdef BY_ADDRESS
    uvec2 addresses[5];  // of the bindings
#endif
};

#ifdef BY_ADDRESS
#include "wide.glsl"
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Quads { Quad items[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Vec4s { vec4 items[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Pairs { uvec2 items[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint items[]; };
#define a_words Words(addresses[A]).items
#define b_words Words(addresses[B]).items
#define a_vec4s Vec4s(addresses[A]).items
#define b_vec4(at) uintBitsToFloat(from_quad(Quads(addresses[B]).items[at]))
#define a_pairs Pairs(addresses[A]).items
#define b_pairs Pairs(addresses[B]).items
#define target_vec4s Vec4s(addresses[TARGET]).items
#else
#define b_vec4(at) b_vec4s[at]
#endif

// This workgroup's share of the result.
struct Tile {
    uvec4 starts;
    uint row, column;
};

Tile find_tile(uint height, uint width) {
    uint index = first_group + gl_WorkGroupID.x;
    uint across = (columns + width - 1) / width, down = (rows + height - 1) / height;
    uint batch = index / (across * down);
    uvec4 starts = batch / batch1_length * batch0_strides + batch % batch1_length * batch1_strides;
    return Tile(offsets + starts, index / across % down * height, index % across * width);
}

vec4 load_vec4(uint operand, uint at) {
    uint type = nibble(TYPES, operand);
    if (type == FLOAT32) return operand == A ? a_vec4s[at / 4] : b_vec4(at / 4);
    if (operand == B && type == NF4) {
        uvec4 codes = uvec4(b_words[NF4_CODE_WORD(at)] >> at % 8 * 4);
        return nf4_values(codes >> uvec4(0, 4, 8, 12)) * uintBitsToFloat(b_words[NF4_SCALE_WORD(at)]);
    }
    return uintBitsToFloat(widen(operand == A ? a_pairs[at / 4] : b_pairs[at / 4], type));
}

uint word(uint operand, uint at) {
    return operand == A ? a_words[at] : operand == B ? b_words[at] : bias_words[at];
}

uvec4 four_words(uint operand, uvec4 at) {
    return uvec4(word(operand, at.x), word(operand, at.y), word(operand, at.z), word(operand, at.w));
}

vec4 words(uint operand, uvec4 at) {
    uint type = nibble(TYPES, operand);
    if (operand == B && type == NF4) {
        vec4 scales = uintBitsToFloat(four_words(B, NF4_SCALE_WORD(at)));
        return nf4_values(four_words(B, NF4_CODE_WORD(at)) >> at % 8 * 4) * scales;
    }
    uvec4 bits = four_words(operand, type == FLOAT32 ? at : at / 2);
    if (type != FLOAT32) bits = bits >> at % 2 * 16 & 0xffffu;
    if (type == FLOAT16) bits = float16_to_bits(bits);
    return uintBitsToFloat(type == BFLOAT16 ? bits << 16 : bits);
}

// block[i][j] is the operand at inner index k + i and outer index `outer` + j. Past the inner end
// it is 0. Past the outer end it repeats what is there, for results that are never stored.
mat4 load_block(uint operand, uint start, uint outer, uint k) {
    uint axis = operand == A ? A_VEC4_AXIS : B_VEC4_AXIS, length = operand == A ? rows : columns;
    uint outer_stride = operand == A ? row_strides[A] : column_strides[B];
    uvec4 ks = k + uvec4(0, 1, 2, 3);
    uvec4 along_inner = (RAGGED ? min(ks, inner - 1) : ks) * inner_strides[operand];
    uvec4 along_outer = start + min(outer + uvec4(0, 1, 2, 3), length - 1) * outer_stride;

    mat4 block;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (axis == ALONG_INNER) block[i] = load_vec4(operand, along_outer[i] + along_inner.x);
        else if (axis == ALONG_OUTER) block[i] = load_vec4(operand, along_outer.x + along_inner[i]);
        else block[i] = words(operand, along_outer + along_inner[i]);
    }
    if (axis == ALONG_INNER) block = transpose(block);
    if (RAGGED) {
        [[unroll]] for (uint i = 0; i < 4; i++) block[i] = ks[i] < inner ? block[i] : vec4(0);
    }
    return block;
}

// sums[i] is a row of a block of the result.
void add_products(inout mat4 sums, vec4 a, vec4 b) {
    [[unroll]] for (uint i = 0; i < 4; i++) sums[i] = fma(vec4(a[i]), b, sums[i]);
}

void store_row(uvec4 starts, uint row, uint column, vec4 sums, bool adds) {
    if (row >= rows || column >= columns) return;
    starts += row * row_strides;
    uvec4 own = min(column + uvec4(0, 1, 2, 3), columns - 1), at = starts[TARGET] + own;
    vec4 result = scale * sums;
    if (adds) {
        result += TARGET_VEC4S ? target_vec4s[at.x / 4] : vec4(
            target_words[at.x], target_words[at.y], target_words[at.z], target_words[at.w]);
    } else if (TERMS > 0) {
        result += words(BIAS, starts[BIAS] + own * column_strides[BIAS]);
        uvec4 far = at + residual_shift;
        if (TERMS > 1) result += vec4(residuals[far.x], residuals[far.y], residuals[far.z], residuals[far.w]);
    }
    if (TARGET_VEC4S) {
        target_vec4s[at.x / 4] = result;
    } else {
        // Past the end, the last column is stored again.
        [[unroll]] for (uint j = 0; j < 4; j++) target_words[at[j]] = result[j];
    }
}

void store_block(uvec4 starts, uint row, uint column, mat4 sums, bool adds) {
    [[unroll]] for (uint i = 0; i < 4; i++) store_row(starts, row + i, column, sums[i], adds);
}
