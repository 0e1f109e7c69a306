#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_control_flow_attributes : require

// Attention for GPUs, whose scores stay in registers (Dao and others, FlashAttention-2).
//
// A workgroup owns 64 positions of one head, and passes the other side by in tiles of 64. It owns
// queries for the result and for their gradient, and keys for the gradients of keys and values. So
// every sum has one owner and a fixed order. An invocation holds 4 × 4 scores of a tile.

layout(local_size_x = 256) in;
layout(constant_id = 0) const uint MODE = 0;
layout(constant_id = 1) const uint SIZE = 64;  // of a query or a key
layout(constant_id = 2) const uint VALUE_SIZE = 64;
layout(constant_id = 3) const bool IS_CAUSAL = false;
layout(constant_id = 4) const uint KEPT = 0x1000000;  // of this many weights, by dropout
layout(constant_id = 5) const bool KEY_IS_PUSHED = true;  // dropout's key, or else it is bound
// Four bits for each of Q, K, V, G and MASK.
layout(constant_id = 6) const uint TYPES = 0;
layout(constant_id = 7) const uint ACCESSES = 0;

#include "include/formats.glsl"
#include "include/floats.glsl"
#include "include/random.glsl"

// The rest are flags: one pass can give the gradients of both keys and values.
const uint RESULT = 0, OF_QUERIES = 1, OF_KEYS = 2, OF_VALUES = 4;
const bool OWNS_KEYS = MODE >= OF_KEYS, HAS_DROPOUT = KEPT < 0x1000000;
const uint Q = 0, K = 1, V = 2, G = 3, MASK = 4;  // G is the result's gradient.
const uint ONE_VEC4 = 1, REPEATED = 2;
const uint TILE = 64, DEPTH = 32, QUERY_BLOCK = 256;
const float LOWEST = -3.4028235e38;

// A target has the axes (batch, position, head, feature).
layout(binding = 0, std430) writeonly buffer First { float first_target[]; };
layout(binding = 1, std430) writeonly buffer Second { float second_target[]; };
#define INPUT(number, name) \
    layout(binding = number, std430) readonly buffer name##Words { uint name##_words[]; }; \
    layout(binding = number, std430) readonly buffer name##Vec4s { uvec4 name##_vec4s[]; };
INPUT(2, q) INPUT(3, k) INPUT(4, v) INPUT(5, g) INPUT(6, mask)
// For each query: its largest score and one over its sum, and the product of G and the result.
layout(binding = 7, std430) readonly buffer Statistics { vec2 statistics[]; };
layout(binding = 8, std430) readonly buffer Along { float along[]; };
layout(binding = 9, std430) readonly buffer DropoutKey { uint bound_key; };

layout(push_constant) uniform Constants {
    uint first_group;
    uint heads, group, queries, keys;  // `group` query heads share a key head.
    float scale, dropout_factor;
    uint pushed_key;
    uvec4 places[5];  // of each operand: its offset, and the strides of batch, head and position
};

// It holds strips of both factors of the scores, and later the weights that are made of them.
const uint PITCH = 2 * TILE / 4 + 1;
shared vec4 tile[DEPTH * PITCH];
shared vec4 strip[DEPTH * TILE / 4];

const uvec4 FOUR = uvec4(0, 1, 2, 3);
uint x, y, batch;  // An invocation has own positions from 4y, and other positions from 4x.

uint word(uint operand, uint at) {
    if (operand == Q) return q_words[at];
    if (operand == K) return k_words[at];
    if (operand == V) return v_words[at];
    return operand == G ? g_words[at] : mask_words[at];
}

uvec4 four_words(uint operand, uint at) {
    if (operand == Q) return q_vec4s[at];
    if (operand == K) return k_vec4s[at];
    if (operand == V) return v_vec4s[at];
    return operand == G ? g_vec4s[at] : mask_vec4s[at];
}

// Four neighbours in a row. Past its end they are 0, and past the last row it repeats that.
vec4 load(uint operand, uint head, uint position, uint column) {
    uint type = nibble(TYPES, operand), access = nibble(ACCESSES, operand);
    uint length = operand == K || operand == V ? keys : queries;
    uint width = operand == MASK ? keys : operand <= K ? SIZE : VALUE_SIZE;
    uvec4 place = places[operand], bits;
    uint start = place.x + batch * place.y + head * place.z + min(position, length - 1) * place.w;
    if (access == ONE_VEC4) {
        uint at = start + min(column, (width - 1) & ~3u);
        bits = type == FLOAT32 ? four_words(operand, at / 4)
            : widen(uvec2(word(operand, at / 2), word(operand, at / 2 + 1)), type);
    } else {
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint at = start + (access == REPEATED ? 0 : min(column + i, width - 1));
            bits[i] = type == FLOAT32
                ? word(operand, at) : floatBitsToUint(widen_one(word(operand, at / 2), at, type));
        }
    }
    return mix(vec4(0), uintBitsToFloat(bits), lessThan(column + FOUR, uvec4(width)));
}

struct Side {
    uint head, first;  // the first position of its tile
};

void put_block(uint operand, Side side, uint feature, uint depth, uint place, uint column) {
    mat4 block;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        block[i] = load(operand, side.head, side.first + 4 * place + i, feature + depth);
    }
    block = transpose(block);
    [[unroll]] for (uint i = 0; i < 4; i++) tile[(depth + i) * PITCH + column] = block[i];
}

// result[i][j] is the product of own row 4y + i and the other side's row 4x + j.
mat4 dot_products(uint own_operand, Side own, uint other_operand, Side other, uint size) {
    uint id = gl_LocalInvocationID.x, depth = id % 8 * 4, column = id / 8;
    mat4 sums = mat4(0);
    for (uint feature = 0; feature < size; feature += DEPTH) {
        if (column < 16) put_block(own_operand, own, feature, depth, column, column);
        else put_block(other_operand, other, feature, depth, column - 16, column);
        barrier();
        for (uint d = 0; d < min(DEPTH, size - feature); d++) {
            vec4 a = tile[d * PITCH + y], b = tile[d * PITCH + 16 + x];
            [[unroll]] for (uint i = 0; i < 4; i++) sums[i] = fma(vec4(a[i]), b, sums[i]);
        }
        barrier();
    }
    return sums;
}

void add_chunk(inout mat4 sums, uint operand, Side other, uint feature) {
    for (uint first = 0; first < TILE; first += DEPTH) {
        strip[y * 16 + x] = load(operand, other.head, other.first + first + y, feature);
        strip[(y + 16) * 16 + x] = load(operand, other.head, other.first + first + y + 16, feature);
        barrier();
        for (uint j = 0; j < DEPTH; j++) {
            vec4 a = tile[(first + j) * 16 + (y ^ (first + j) / 4)], b = strip[j * 16 + x];
            [[unroll]] for (uint i = 0; i < 4; i++) sums[i] = fma(vec4(a[i]), b, sums[i]);
        }
        barrier();
    }
}

// sums[c][i] has features from 64c + 4x of own row 4y + i. It adds weights times the other's rows.
void add_weighted(inout mat4 sums[4], mat4 weights, uint operand, Side other, uint size) {
    weights = transpose(weights);
    // The exclusive or spreads these stores over the banks.
    [[unroll]] for (uint j = 0; j < 4; j++) tile[(4 * x + j) * 16 + (y ^ x)] = weights[j];
    // Mesa unrolls no loop that has another inside, and would then keep the sums in memory.
    add_chunk(sums[0], operand, other, 4 * x);
    if (size > TILE) add_chunk(sums[1], operand, other, TILE + 4 * x);
    if (size > 2 * TILE) add_chunk(sums[2], operand, other, 2 * TILE + 4 * x);
    if (size > 3 * TILE) add_chunk(sums[3], operand, other, 3 * TILE + 4 * x);
}

// Over the 16 invocations that share four rows.
vec4 over_rows(vec4 own, bool sum) {
    strip[16 * y + x] = own;
    barrier();
    own = strip[16 * y];
    for (uint i = 1; i < 16; i++) own = sum ? own + strip[16 * y + i] : max(own, strip[16 * y + i]);
    barrier();
    return own;
}

// From here on, [i] of a block is a query and [i][j] a key, whichever side is the workgroup's own.
mat4 by_query(mat4 block) {
    return OWNS_KEYS ? transpose(block) : block;
}

vec4 masked(vec4 products, uint head, uint query, uint key) {
    vec4 scores = scale * products;
    if (nibble(TYPES, MASK) != NUMBER) scores += load(MASK, head, query, key);
    uint end = query >= queries ? 0 : IS_CAUSAL ? min(keys, query + 1) : keys;
    return mix(-INFINITY, scores, lessThan(key + FOUR, uvec4(end)));
}

// The numbers are those of the form in blocks, in nn/_attention.py, so a seed fits every device.
vec4 dropout_factors(uint head, uint query, uint key) {
    if (!HAS_DROPOUT) return vec4(1);
    uint block = query / QUERY_BLOCK, stop = min(queries, (block + 1) * QUERY_BLOCK);
    uint row = (batch * heads + head) * (stop - block * QUERY_BLOCK) + query % QUERY_BLOCK;
    uint own_key = (KEY_IS_PUSHED ? pushed_key : bound_key) + (block * NOISE_STEP & 0x7fffffffu);
    uvec4 bits = random_bits(row * (IS_CAUSAL ? min(stop, keys) : keys) + key + FOUR, uvec4(own_key));
    return mix(vec4(0), vec4(dropout_factor), lessThan(bits >> 8, uvec4(KEPT)));
}

void store_chunk(bool is_second, mat4 sums, vec4 factors, Side own, uint size, uint first) {
    uint length = OWNS_KEYS ? keys : queries, own_heads = OWNS_KEYS ? heads / group : heads;
    [[unroll]] for (uint i = 0; i < 16; i++) {
        uint position = own.first + 4 * y + i / 4, feature = first + 4 * x + i % 4;
        uint at = ((batch * length + position) * own_heads + own.head) * size + feature;
        float value = sums[i / 4][i % 4] * factors[i / 4];
        if (position < length && feature < size) {
            if (is_second) second_target[at] = value;
            else first_target[at] = value;
        }
    }
}

void store(bool is_second, mat4 sums[4], vec4 factors, Side own, uint size) {
    store_chunk(is_second, sums[0], factors, own, size, 0);
    if (size > TILE) store_chunk(is_second, sums[1], factors, own, size, TILE);
    if (size > 2 * TILE) store_chunk(is_second, sums[2], factors, own, size, 2 * TILE);
    if (size > 3 * TILE) store_chunk(is_second, sums[3], factors, own, size, 3 * TILE);
}

uint visible_keys(Side own) {
    return IS_CAUSAL ? min(keys, own.first + TILE) : keys;
}

void attend(Side own) {
    mat4 sums[4] = {mat4(0), mat4(0), mat4(0), mat4(0)};
    vec4 largest = vec4(LOWEST), totals = vec4(0);
    uint query = own.first + 4 * y;
    for (Side other = Side(own.head / group, 0); other.first < visible_keys(own); other.first += TILE) {
        mat4 scores = dot_products(Q, own, K, other, SIZE);
        vec4 before = largest;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            scores[i] = masked(scores[i], own.head, query + i, other.first + 4 * x);
            largest[i] = max(max(largest[i], scores[i].x), max(max(scores[i].y, scores[i].z), scores[i].w));
        }
        largest = over_rows(largest, false);
        vec4 shrink = exponential(difference(before, largest));
        [[unroll]] for (uint i = 0; i < 4; i++) {
            scores[i] = exponential(difference(scores[i], vec4(largest[i])));
            totals[i] = totals[i] * shrink[i] + dot(scores[i], vec4(1));
            scores[i] *= dropout_factors(own.head, query + i, other.first + 4 * x);
            [[unroll]] for (uint c = 0; c < 4; c++) sums[c][i] *= shrink[i];
        }
        add_weighted(sums, scores, V, other, VALUE_SIZE);
    }
    totals = over_rows(totals, true);
    vec4 factors = mix(1.0 / totals, vec4(0), equal(floatBitsToUint(totals), uvec4(0)));
    store(false, sums, factors, own, VALUE_SIZE);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint at = 2 * ((batch * heads + own.head) * queries + query + i);
        if (x == 0 && query + i < queries) {
            second_target[at] = largest[i];
            second_target[at + 1] = factors[i];
        }
    }
}

void add_gradients(inout mat4 sums[4], inout mat4 of_values[4], Side own, Side other) {
    Side asking = OWNS_KEYS ? other : own;
    uint query = asking.first + 4 * (OWNS_KEYS ? x : y);
    uint key = OWNS_KEYS ? own.first + 4 * y : other.first + 4 * x;
    mat4 weights = by_query(dot_products(OWNS_KEYS ? K : Q, own, OWNS_KEYS ? Q : K, other, SIZE));
    mat4 slopes = mat4(0);
    if (MODE != OF_VALUES) {
        slopes = by_query(dot_products(OWNS_KEYS ? V : G, own, OWNS_KEYS ? G : V, other, VALUE_SIZE));
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint at = (batch * heads + asking.head) * queries + min(query + i, queries - 1);
        vec4 scores = masked(weights[i], asking.head, query + i, key);
        vec4 probabilities = exponential(difference(scores, statistics[at].xxxx)) * statistics[at].y;
        vec4 factors = dropout_factors(asking.head, query + i, key);
        slopes[i] = difference(slopes[i] * factors, vec4(along[at])) * probabilities;
        weights[i] = probabilities * factors;
    }
    if ((MODE & OF_VALUES) != 0) add_weighted(of_values, by_query(weights), G, other, VALUE_SIZE);
    if (MODE != OF_VALUES) add_weighted(sums, by_query(slopes), OWNS_KEYS ? Q : K, other, SIZE);
}

void main() {
    x = gl_LocalInvocationID.x % 16, y = gl_LocalInvocationID.x / 16;
    uint index = first_group + gl_WorkGroupID.x, own_heads = OWNS_KEYS ? heads / group : heads;
    uint tiles = ((OWNS_KEYS ? keys : queries) + TILE - 1) / TILE;
    Side own = Side(index / tiles % own_heads, index % tiles * TILE);
    batch = index / tiles / own_heads;
    if (MODE == RESULT) {
        attend(own);
        return;
    }
    mat4 sums[4] = {mat4(0), mat4(0), mat4(0), mat4(0)}, of_values[4] = sums;
    uint start = OWNS_KEYS && IS_CAUSAL ? own.first : 0, end = OWNS_KEYS ? queries : visible_keys(own);
    for (uint member = 0; member < (OWNS_KEYS ? group : 1); member++) {
        Side other = Side(OWNS_KEYS ? own.head * group + member : own.head / group, start);
        for (; other.first < end; other.first += TILE) add_gradients(sums, of_values, own, other);
    }
    if (MODE != OF_VALUES) store(false, sums, vec4(scale), own, SIZE);
    if ((MODE & OF_VALUES) != 0) store(true, of_values, vec4(1), own, VALUE_SIZE);
}
