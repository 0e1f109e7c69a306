// Attention that stores no scores (Dao and others, FlashAttention-2). The shader that includes this
// file supplies the matrix products.
//
// A workgroup owns 64 positions of one head, and passes the other side by in tiles of 64. It owns
// queries for the result and for their gradient, and keys for the gradients of keys and values. So
// every sum has one owner and a fixed order. An invocation holds 4 × 4 scores of a tile.

layout(local_size_x = 256) in;
layout(constant_id = 0) const uint MODE = 0;
layout(constant_id = 1) const uint SIZE = 64;  // of a query or a key
layout(constant_id = 2) const uint VALUE_SIZE = 64;
layout(constant_id = 3) const bool HAS_SOFTCAP = false;
layout(constant_id = 4) const uint KEPT = 0x1000000;  // of this many weights, by dropout
layout(constant_id = 5) const bool KEY_IS_PUSHED = true;  // dropout's key, or else it is bound
// Four bits for each of Q, K, V, G, MASK and O.
layout(constant_id = 6) const uint TYPES = 0;
layout(constant_id = 7) const uint ACCESSES = 0;
layout(constant_id = 8) const uint FIRST_TYPE = 0;  // of the targets
layout(constant_id = 9) const uint SECOND_TYPE = 0;
layout(constant_id = 10) const uint ROUNDING = 0;  // the type that factors are rounded to

#include "formats.glsl"
#include "floats.glsl"
#include "random.glsl"

// The rest are flags: one pass can give the gradients of both keys and values.
const uint RESULT = 0, OF_QUERIES = 1, OF_KEYS = 2, OF_VALUES = 4;
const bool OWNS_KEYS = MODE >= OF_KEYS, HAS_DROPOUT = KEPT < 0x1000000;
const uint Q = 0, K = 1, V = 2, G = 3, MASK = 4, O = 5;  // O is the result, and G its gradient.
const uint ONE_VEC4 = 1, REPEATED = 2;
const uint TILE = 64, QUERY_BLOCK = 256;
const float LOWEST = -3.4028235e38;

// A target has the axes (batch, position, head, feature), with whole vec4s of features. Where the
// workgroup owns queries, the second target has numbers for each: `statistics`, or else `along`.
#define TARGET(number, name) \
    layout(binding = number, std430) writeonly buffer name##Floats { float name##_floats[]; }; \
    layout(binding = number, std430) writeonly buffer name##Pairs { uvec2 name##_pairs[]; }; \
    layout(binding = number, std430) writeonly buffer name##Vec4s { vec4 name##_vec4s[]; };
TARGET(0, first) TARGET(1, second)
#define INPUT(number, name) \
    layout(binding = number, std430) readonly buffer name##Words { uint name##_words[]; }; \
    layout(binding = number, std430) readonly buffer name##Pairs { uvec2 name##_pairs[]; }; \
    layout(binding = number, std430) readonly buffer name##Vec4s { uvec4 name##_vec4s[]; };
INPUT(2, q) INPUT(3, k) INPUT(4, v) INPUT(5, g) INPUT(6, mask) INPUT(7, o)
// For each query: its largest score and one over its sum, and the product of G and the result.
layout(binding = 8, std430) readonly buffer Statistics { vec2 statistics[]; };
layout(binding = 9, std430) readonly buffer Along { float along[]; };
layout(binding = 10, std430) readonly buffer DropoutKey { uint bound_key; };

layout(push_constant) uniform Constants {
    uint first_group;
    uint heads, group, queries, keys;  // `group` query heads share a key head.
    float scale, dropout_factor;
    uint pushed_key;
    uvec4 places[5];  // of Q to MASK: the offset, and the strides of batch, head and position
    uint earlier, later;  // how many keys a query sees before and after its own position
    float softcap;
};

shared vec4 strip[512];

const uvec4 FOUR = uvec4(0, 1, 2, 3);
uint x, y, batch;  // An invocation has own positions from 4y, and other positions from 4x.

struct Side {
    uint head, first;  // the first position of its tile
};

// The shader that includes this file defines the products. It keeps eight chunks of sums, each for
// 64 features of the own positions: four for the first target, and four for the second.

// result[i][j] is the product of own row 4y + i and the other side's row 4x + j.
mat4 dot_products(uint own_operand, Side own, uint other_operand, Side other, uint size);
// These are the weights, laid out alike, for the calls of `add_chunk` that follow.
void put_weights(mat4 weights);
// Adds the weights times 64 features of the other side's rows.
void add_chunk(uint chunk, uint operand, Side other, uint feature);
void clear_sums();
// Multiplies the first four chunks by a factor for each own row from 4y.
void shrink_sums(vec4 factors);
// result[i] has the features from 4x of own row 4y + i.
mat4 chunk_of(uint chunk);

uint word(uint operand, uint at) {
    return operand == Q ? q_words[at] : operand == K ? k_words[at] : operand == V ? v_words[at]
        : operand == G ? g_words[at] : operand == O ? o_words[at] : mask_words[at];
}

uvec2 two_words(uint operand, uint at) {
    return operand == Q ? q_pairs[at] : operand == K ? k_pairs[at] : operand == V ? v_pairs[at]
        : operand == G ? g_pairs[at] : operand == O ? o_pairs[at] : mask_pairs[at];
}

uvec4 four_words(uint operand, uint at) {
    return operand == Q ? q_vec4s[at] : operand == K ? k_vec4s[at] : operand == V ? v_vec4s[at]
        : operand == G ? g_vec4s[at] : operand == O ? o_vec4s[at] : mask_vec4s[at];
}

uint width_of(uint operand) {
    return operand == MASK ? keys : operand <= K ? SIZE : VALUE_SIZE;
}

uint target_row(Side own, uint position, uint size) {
    uint length = OWNS_KEYS ? keys : queries, own_heads = OWNS_KEYS ? heads / group : heads;
    return ((batch * length + position) * own_heads + own.head) * ((size + 3) & ~3u);
}

// Past the last row it repeats that.
uint row_start(uint operand, uint head, uint position) {
    position = min(position, (operand == K || operand == V ? keys : queries) - 1);
    uvec4 place = places[min(operand, MASK)];
    return operand == O ? target_row(Side(head, 0), position, VALUE_SIZE)
        : place.x + batch * place.y + head * place.z + position * place.w;
}

// Four neighbours in a row. Past its end they are 0.
vec4 load(uint operand, uint head, uint position, uint column) {
    uint type = nibble(TYPES, operand), access = nibble(ACCESSES, operand), width = width_of(operand);
    uint start = row_start(operand, head, position);
    uvec4 bits;
    if (access == ONE_VEC4) {
        uint at = (start + min(column, width - 1)) / 4;
        bits = type == FLOAT32 ? four_words(operand, at) : widen(two_words(operand, at), type);
    } else {
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint at = start + (access == REPEATED ? 0 : min(column + i, width - 1));
            bits[i] = word(operand, type == FLOAT32 ? at : at / 2);
            if (type != FLOAT32) bits[i] = floatBitsToUint(widen_one(bits[i], at, type));
        }
    }
    return mix(vec4(0), uintBitsToFloat(bits), lessThan(column + FOUR, uvec4(width)));
}

vec4 load_rounded(uint operand, uint head, uint position, uint column) {
    vec4 values = load(operand, head, position, column);
    return nibble(TYPES, operand) == ROUNDING ? values : rounded(values, ROUNDING);
}

// Mesa unrolls no loop that has another inside, and would then keep the sums in memory.
void add_weighted(uint first_chunk, mat4 weights, uint operand, Side other) {
    put_weights(weights);
    add_chunk(first_chunk, operand, other, 0);
    if (width_of(operand) > TILE) add_chunk(first_chunk + 1, operand, other, TILE);
    if (width_of(operand) > 2 * TILE) add_chunk(first_chunk + 2, operand, other, 2 * TILE);
    if (width_of(operand) > 3 * TILE) add_chunk(first_chunk + 3, operand, other, 3 * TILE);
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

// The first key that some of these queries see, and the end of such keys.
uvec2 visible_keys(uint first_query, uint end_query) {
    return uvec2(first_query - min(first_query, earlier), min(keys, end_query + later));
}

// No score is above `largest`, so this needs fewer checks than `exponential`.
vec4 weights_of(vec4 scores, vec4 largest) {
    vec4 margins = difference(scores, largest);
    return mix(exp(margins), vec4(0), lessThan(margins, vec4(-87.3)));
}

vec4 capped(vec4 products) {
    return HAS_SOFTCAP ? softcap * hyperbolic_tangent(scale / softcap * products) : scale * products;
}

vec4 masked(vec4 scores, uint head, uint query, uint key) {
    if (nibble(TYPES, MASK) != NUMBER) scores += load(MASK, head, query, key);
    uvec2 range = visible_keys(query, query + 1);
    uint count = query < queries ? range.y - min(range.x, range.y) : 0;
    return mix(-INFINITY, scores, lessThan(key + FOUR - range.x, uvec4(count)));
}

// The numbers are those of the form in blocks, in nn/_attention_in_blocks.py, so a seed fits every device.
vec4 dropout_factors(uint head, uint query, uint key) {
    if (!HAS_DROPOUT) return vec4(1);
    uint block = query / QUERY_BLOCK, start = block * QUERY_BLOCK, stop = min(queries, start + QUERY_BLOCK);
    uvec2 range = visible_keys(start, stop);
    range.x &= ~3u;
    uint row = (batch * heads + head) * (stop - start) + query % QUERY_BLOCK;
    uint own_key = (KEY_IS_PUSHED ? pushed_key : bound_key) + (block * NOISE_STEP & 0x7fffffffu);
    uvec4 bits = random_bits(row * (range.y - range.x) + key - range.x + FOUR, uvec4(own_key));
    return mix(vec4(0), vec4(dropout_factor), lessThan(bits >> 8, uvec4(KEPT)));
}

void store_chunk(uint chunk, vec4 factors, Side own, uint size) {
    uint type = chunk < 4 ? FIRST_TYPE : SECOND_TYPE, feature = chunk % 4 * TILE + 4 * x;
    mat4 sums = chunk_of(chunk);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint position = own.first + 4 * y + i, at = (target_row(own, position, size) + feature) / 4;
        vec4 values = sums[i] * factors[i];
        uvec2 pairs = narrow(floatBitsToUint(values), type, false, uvec4(0));
        if (position < (OWNS_KEYS ? keys : queries) && feature < size) {
            if (chunk < 4 && type == FLOAT32) first_vec4s[at] = values;
            else if (chunk < 4) first_pairs[at] = pairs;
            else if (type == FLOAT32) second_vec4s[at] = values;
            else second_pairs[at] = pairs;
        }
    }
}

void store(uint first_chunk, vec4 factors, Side own, uint size) {
    store_chunk(first_chunk, factors, own, size);
    if (size > TILE) store_chunk(first_chunk + 1, factors, own, size);
    if (size > 2 * TILE) store_chunk(first_chunk + 2, factors, own, size);
    if (size > 3 * TILE) store_chunk(first_chunk + 3, factors, own, size);
}

// The other side's positions that this tile meets, from the start of a tile. The rest are skipped.
uvec2 other_range(Side own) {
    uvec2 range = visible_keys(own.first, own.first + TILE);
    if (OWNS_KEYS) range = uvec2(own.first - min(own.first, later), min(queries, own.first + TILE + earlier));
    return uvec2(range.x / TILE * TILE, range.y);
}

void attend(Side own) {
    vec4 largest = vec4(LOWEST), totals = vec4(0);
    uint query = own.first + 4 * y;
    uvec2 range = other_range(own);
    for (Side other = Side(own.head / group, range.x); other.first < range.y; other.first += TILE) {
        mat4 scores = dot_products(Q, own, K, other, SIZE);
        vec4 before = largest;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            scores[i] = masked(capped(scores[i]), own.head, query + i, other.first + 4 * x);
            largest[i] = max(max(largest[i], scores[i].x), max(max(scores[i].y, scores[i].z), scores[i].w));
        }
        largest = over_rows(largest, false);
        vec4 shrink = weights_of(before, largest);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            scores[i] = weights_of(scores[i], vec4(largest[i]));
            totals[i] = totals[i] * shrink[i] + dot(scores[i], vec4(1));
            scores[i] *= dropout_factors(own.head, query + i, other.first + 4 * x);
        }
        shrink_sums(shrink);
        add_weighted(0, scores, V, other);
    }
    totals = over_rows(totals, true);
    vec4 factors = mix(1.0 / totals, vec4(0), equal(floatBitsToUint(totals), uvec4(0)));
    store(0, factors, own, VALUE_SIZE);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint at = 2 * ((batch * heads + own.head) * queries + query + i);
        if (x == 0 && query + i < queries) {
            second_floats[at] = largest[i];
            second_floats[at + 1] = factors[i];
        }
    }
}

// The owner of queries finds these, and leaves them for the owners of keys.
vec4 find_along(Side own) {
    uint query = own.first + 4 * y;
    vec4 found = vec4(0);
    for (uint feature = 4 * x; feature < VALUE_SIZE; feature += TILE) {
        [[unroll]] for (uint i = 0; i < 4; i++) {
            found[i] += dot(load_rounded(G, own.head, query + i, feature), load(O, own.head, query + i, feature));
        }
    }
    found = over_rows(found, true);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (x == 0 && query + i < queries) second_floats[(batch * heads + own.head) * queries + query + i] = found[i];
    }
    return found;
}

void add_gradients(Side own, Side other, vec4 own_along) {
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
        vec4 scores = capped(weights[i]), seen = masked(scores, asking.head, query + i, key);
        vec4 probabilities = weights_of(seen, statistics[at].xxxx) * statistics[at].y;
        vec4 factors = dropout_factors(asking.head, query + i, key);
        slopes[i] = difference(slopes[i] * factors, vec4(OWNS_KEYS ? along[at] : own_along[i])) * probabilities;
        if (HAS_SOFTCAP) slopes[i] *= 1.0 - scores * scores / (softcap * softcap);
        weights[i] = probabilities * factors;
    }
    if ((MODE & OF_VALUES) != 0) add_weighted(4, by_query(weights), G, other);
    if (MODE != OF_VALUES) add_weighted(0, by_query(slopes), OWNS_KEYS ? Q : K, other);
}

void main() {
    x = gl_LocalInvocationID.x % 16, y = gl_LocalInvocationID.x / 16;
    uint index = first_group + gl_WorkGroupID.x, own_heads = OWNS_KEYS ? heads / group : heads;
    uint tiles = ((OWNS_KEYS ? keys : queries) + TILE - 1) / TILE;
    Side own = Side(index / tiles % own_heads, index % tiles * TILE);
    batch = index / tiles / own_heads;
    clear_sums();
    if (MODE == RESULT) {
        attend(own);
        return;
    }
    vec4 own_along = OWNS_KEYS ? vec4(0) : find_along(own);
    uvec2 range = other_range(own);
    for (uint member = 0; member < (OWNS_KEYS ? group : 1); member++) {
        Side other = Side(OWNS_KEYS ? own.head * group + member : own.head / group, range.x);
        for (; other.first < range.y; other.first += TILE) add_gradients(own, other, own_along);
    }
    if (MODE != OF_VALUES) store(0, vec4(scale), own, SIZE);
    if ((MODE & OF_VALUES) != 0) store(4, vec4(1), own, VALUE_SIZE);
}
