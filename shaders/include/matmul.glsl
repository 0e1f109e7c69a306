// What the matrix products share: target = scale · (A B + LOW_A LOW_B) + bias + residual.
//
// All work on blocks of 4 × 4, which registers transpose for free, so a factor gets 16-byte loads
// whichever way it lies. The low-rank pair is LoRA's, and simply continues the inner axis.

layout(local_size_x_id = 0) in;
// An invocation's share of the result, in blocks.
layout(constant_id = 1) const uint ROW_BLOCKS = 1;
layout(constant_id = 2) const uint COLUMN_BLOCKS = 1;
// Four bits for each operand, and then ROLE. One that is absent has the type NUMBER.
layout(constant_id = 3) const uint TYPES = 0;
layout(constant_id = 4) const uint VEC4_AXES = 0;
layout(constant_id = 5) const uint ROUNDING = 0;  // the type that factors are rounded to
layout(constant_id = 6) const bool RAGGED = true;  // whether the last step passes the inner end
layout(constant_id = 7) const bool RAGGED_COLUMNS = true;  // whether the last vec4 of a row does
layout(constant_id = 8) const uint RANK = 0;  // the inner length of the low-rank pair

const uint TARGET = 0, A = 1, B = 2, BIAS = 3, LOW_A = 4, LOW_B = 5, RESIDUAL = 6;
// The axis along which an operand has aligned vec4s. Outer means A's rows, or else the columns.
const uint NOWHERE = 0, ALONG_INNER = 1, ALONG_OUTER = 2;
// What stands in the place of the bias. `Matmul`, in _kernels/matmul.py, describes them.
const uint ROLE = TYPES >> 28, TERM = 0, GATE = 1, ROW_GROUPS = 2, INNER_GROUPS = 3;
const uvec4 FOUR = uvec4(0, 1, 2, 3);

#define FACTOR(number, name) \
    layout(binding = number, std430) readonly buffer name##Words { uint name##_words[]; }; \
    layout(binding = number, std430) readonly buffer name##Pairs { uvec2 name##_pairs[]; }; \
    layout(binding = number, std430) readonly buffer name##Vec4s { uvec4 name##_vec4s[]; };
FACTOR(1, a) FACTOR(2, b) FACTOR(4, low_a) FACTOR(5, low_b)
// As a TERM, integers here are labels. Rows from the first negative one on are not needed.
layout(binding = 3, std430) readonly buffer Bias { uint bias_words[]; };
// It has the target's strides, and may be the target itself.
layout(binding = 6, std430) readonly buffer Residual { uint residual_words[]; };

layout(push_constant) uniform Constants {
    uint first_group;
    uint batch1_length, all_rows, columns, all_inner;
    float scale;
    uint target_row_stride;
    uint residual_shift;  // from an element of the target to its own of the residual
    uvec4 offsets, batch0_strides, batch1_strides;  // of TARGET, A, B and BIAS
    uvec2 low_offsets;
    uvec2 strides[5];  // from A to LOW_B: the outer and the inner one, or a row's and a column's
#ifdef BY_ADDRESS
    uvec2 addresses[7];  // of the bindings
#endif
};

#ifdef BY_ADDRESS
#include "wide.glsl"
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Quads { Quad items[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Vec4s { uvec4 items[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Pairs { uvec2 items[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint items[]; };
#define target_vec4s Vec4s(addresses[TARGET]).items
#endif

#include "target.glsl"
#include "floats.glsl"
#include "nf4.glsl"

uint rows, inner;  // where this workgroup's group ends, or else all of them

uint type_of(uint operand) {
    return nibble(TYPES, operand);
}

uint vec4_axis(uint operand) {
    return nibble(VEC4_AXES, operand);
}

bool is_left(uint factor) {
    return factor == A || factor == LOW_A;
}

uint inner_length(uint factor) {
    return factor <= B ? inner : RANK;
}

uint inner_stride(uint factor) {
    return vec4_axis(factor) == ALONG_INNER ? 1 : strides[factor - 1].y;
}

bool is_ragged(uint factor) {
    return RAGGED || factor > B;
}

// This workgroup's share of the result.
struct Tile {
    uvec4 starts;
    uint row, column;
    uint inner;  // 0 if its rows are not needed
};

// The first row or inner index of a group of the batch, within the part that this dispatch has.
uint group_start(uint group) {
    uint at = offsets[BIAS] + group, skipped = strides[BIAS - 1].x;
    uint start = at == 0 ? 0 : bias_words[at - 1];
    return min(max(start, skipped) - skipped, ROLE == ROW_GROUPS ? all_rows : all_inner);
}

// A group needs at most one tile more than its rows would fill. So the tiles of group g can be
// counted from start / height + g, which a search finds, with no pass to add up the earlier ones.
uint find_group(uint down, uint height, out uint row) {
    uint low = 0, high = batch1_length - 1;
    while (low < high) {
        uint middle = (low + high + 1) / 2;
        if (group_start(middle) / height + middle <= down) low = middle;
        else high = middle - 1;
    }
    uint start = group_start(low), first = start / height + low;
    rows = group_start(low + 1);
    row = down < first ? rows : start + (down - first) * height;
    return low;
}

Tile find_tile(uint height, uint width) {
    rows = all_rows;
    inner = all_inner;
    uint index = first_group + gl_WorkGroupID.x;
    uint across = (columns + width - 1) / width, down = (rows + height - 1) / height;
    uint batch = index / (across * down), row = index / across % down * height;
    if (ROLE == ROW_GROUPS) batch = find_group(index / across, height, row);
    uvec4 starts = offsets + batch / batch1_length * batch0_strides + batch % batch1_length * batch1_strides;
    bool is_ignored = false;
    if (ROLE == TERM && type_of(BIAS) == INT32) {
        is_ignored = int(bias_words[starts[BIAS] + row * strides[BIAS - 1].x]) < 0;
    } else if (ROLE == INNER_GROUPS) {
        uint start = group_start(batch), end = group_start(batch + 1);
        is_ignored = end <= start;
        inner = is_ignored ? 1 : end - start;
        if (!is_ignored) starts += start * uvec4(0, strides[A - 1].y, strides[B - 1].y, 0);
    }
    return Tile(starts, row, index % across * width, is_ignored ? 0 : inner);
}

bool is_spare(Tile tile) {
    return ROLE == ROW_GROUPS && tile.row >= rows;
}

// Drivers inline every call before they specialize. So these functions have few calls, which keeps
// down the time that each variant takes to compile.
#ifdef BY_ADDRESS
uint word(uint operand, uint at) {
    return Words(addresses[operand]).items[at];
}

uvec2 load_pair(uint factor, uint at) {
    return Pairs(addresses[factor]).items[at];
}

uvec4 load_vec4(uint factor, uint at) {
    return is_left(factor) ? Vec4s(addresses[factor]).items[at] : from_quad(Quads(addresses[factor]).items[at]);
}
#else
uint word(uint operand, uint at) {
    return operand == A ? a_words[at] : operand == B ? b_words[at] : operand == BIAS ? bias_words[at]
        : operand == LOW_A ? low_a_words[at] : operand == LOW_B ? low_b_words[at] : residual_words[at];
}

uvec2 load_pair(uint factor, uint at) {
    return factor == A ? a_pairs[at] : factor == B ? b_pairs[at]
        : factor == LOW_A ? low_a_pairs[at] : low_b_pairs[at];
}

uvec4 load_vec4(uint factor, uint at) {
    return factor == A ? a_vec4s[at] : factor == B ? b_vec4s[at]
        : factor == LOW_A ? low_a_vec4s[at] : low_b_vec4s[at];
}
#endif

uvec4 four_words(uint operand, uvec4 at) {
    uvec4 found;
    [[unroll]] for (uint i = 0; i < 4; i++) found[i] = word(operand, at[i]);
    return found;
}

vec4 gather_floats(uint operand, uvec4 at) {
    uint type = type_of(operand);
    uvec4 bits = four_words(operand, type == FLOAT32 ? at : at / 2);
    if (type != FLOAT32) bits = bits >> at % 2 * 16 & 0xffffu;
    if (type == FLOAT16) bits = float16_to_bits(bits);
    return uintBitsToFloat(type == BFLOAT16 ? bits << 16 : bits);
}

vec4 gather_nf4(uvec4 at) {
    uint type = type_of(B);
    vec4 scales = nf4_scales(type, four_words(B, nf4_scale_words(type, at)), at);
    return nf4_values(four_words(B, nf4_code_words(type, at)) >> at % 8 * 4) * scales;
}

// Four elements of a factor. A vec4 comes as it lies in memory, so that nothing waits for it yet:
// for nf4 that is the word of its codes, that of its scale, and its position. Others come as float32.
uvec4 fetch(uint factor, uvec4 at) {
    uint type = type_of(factor);
    uvec4 found;
    if (vec4_axis(factor) == NOWHERE) {
        found = floatBitsToUint(is_nf4(type) ? gather_nf4(at) : gather_floats(factor, at));
    } else if (is_nf4(type)) {
        found = uvec4(word(B, nf4_code_words(type, at).x), word(B, nf4_scale_words(type, at).x), at.x, 0);
    } else {
        found = type == FLOAT32 ? load_vec4(factor, at.x / 4) : uvec4(load_pair(factor, at.x / 4), 0, 0);
    }
    return found;
}

// The four that were fetched, in the lowest bits.
uint fetched_codes(uvec4 fetched) {
    return fetched.x >> (fetched.z & 4) * 4;
}

uint fetched_type(uint factor) {
    return vec4_axis(factor) == NOWHERE ? FLOAT32 : type_of(factor);
}

// The places of four lines, from `outer` on. Past the end it repeats the last.
uvec4 line_starts(uint factor, Tile tile, uint outer) {
    uint start = factor <= B ? (factor == A ? tile.starts[A] : tile.starts[B])
        : factor == LOW_A ? low_offsets.x : low_offsets.y;
    return start + min(outer + FOUR, (is_left(factor) ? rows : columns) - 1) * strides[factor - 1].x;
}

// Part i of the block at these lines and from inner index k. That is line i, unless the factor's
// vec4s lie across the lines.
uvec4 fetch_part(uint factor, uvec4 lines, uint k, uint i) {
    uvec4 ks = is_ragged(factor) ? min(k + FOUR, inner_length(factor) - 1) : k + FOUR;
    uvec4 along = ks * inner_stride(factor);
    return fetch(factor, vec4_axis(factor) == ALONG_OUTER ? lines + along[i] : lines[i] + along);
}

// block[i][j] is the factor at inner index k + i and outer index `outer` + j. Past the inner end
// it is 0. Past the outer end it is anything, for results that are never stored.
mat4 load_block(uint factor, Tile tile, uint outer, uint k) {
    uint type = fetched_type(factor);
    uvec4 lines = line_starts(factor, tile, outer);
    mat4 block;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 bits = fetch_part(factor, lines, k, i);
        if (is_nf4(type)) {
            block[i] = nf4_values(uvec4(fetched_codes(bits)) >> 4 * FOUR) * nf4_scales(type, bits.yyyy, bits.zzzz);
        } else {
            block[i] = uintBitsToFloat(type == FLOAT32 ? bits : widen(bits.xy, type));
        }
        if (type_of(factor) != ROUNDING) block[i] = rounded(block[i], ROUNDING);
    }
    if (vec4_axis(factor) != ALONG_OUTER) block = transpose(block);
    if (is_ragged(factor)) {
        [[unroll]] for (uint i = 0; i < 4; i++) block[i] = k + i < inner_length(factor) ? block[i] : vec4(0);
    }
    return block;
}

// sums[i] is a row of a block of the result.
void add_products(inout mat4 sums, vec4 a, vec4 b) {
    [[unroll]] for (uint i = 0; i < 4; i++) sums[i] = fma(vec4(a[i]), b, sums[i]);
}

// If it `resumes`, this invocation has left the sums so far, with their terms, in a float32 target.
void store_row(Tile tile, uint row, uint column, vec4 sums, bool resumes) {
    if (row >= rows || column >= columns) return;
    uint access = vec4_axis(TARGET) == NOWHERE ? SCATTERED : ONE_VEC4;
    uvec4 own = RAGGED_COLUMNS ? min(column + FOUR, columns - 1) : column + FOUR;
    uvec4 at = tile.starts[TARGET] + row * target_row_stride + own;
    uvec4 of_bias = tile.starts[BIAS] + row * strides[BIAS - 1].x + own * strides[BIAS - 1].y;
    vec4 result = scale * sums;
    if (ROLE == GATE) {
        vec4 gate = gather_floats(BIAS, of_bias);
        result *= gate * sigmoid(gate);
    }
    if (resumes) {
        result += uintBitsToFloat(access == ONE_VEC4 ? target_vec4s[at.x / 4]
            : uvec4(target_words[at.x], target_words[at.y], target_words[at.z], target_words[at.w]));
    } else {
        if (ROLE == TERM && type_of(BIAS) <= BFLOAT16) result += gather_floats(BIAS, of_bias);
        if (type_of(RESIDUAL) != NUMBER) result += gather_floats(RESIDUAL, at + residual_shift);
    }
    store(type_of(TARGET), access, at, RAGGED_COLUMNS ? columns - column : 4, floatBitsToUint(result));
}

void store_block(Tile tile, uint row, uint column, mat4 sums, bool resumes) {
    [[unroll]] for (uint i = 0; i < 4; i++) store_row(tile, row + i, column, sums[i], resumes);
}
