#version 450
#extension GL_GOOGLE_include_directive : require

// The softmax of each row, its logarithm, and their gradients. For attention it also adds a mask
// and hides the columns past a row's last key.

#include "include/rows.glsl"

layout(constant_id = 4) const bool GRADIENT = false;
layout(constant_id = 5) const bool LOGARITHM = false;
layout(constant_id = 6) const bool ALLOWS_EMPTY = false;  // A row of only −∞ then gives zeros.

const uint X = 1, MASK = 2, VISIBLE = 3;  // VISIBLE is an IOTA: the number of columns that count.
const uint Y = 1, G = 2;  // of the gradient
const float LOWEST = -3.4028235e38;

vec4 scores(Row row, uint column, uint end) {
    vec4 x = four(row, X, column);
    return before(end, column, is_given(MASK) ? x + four(row, MASK, column) : x, -INFINITY);
}

void forward(Row row) {
    uint end = is_given(VISIBLE) ? min(width, row.starts[VISIBLE]) : width;
    vec4 own = ALLOWS_EMPTY ? vec4(LOWEST) : -INFINITY;
    FOR_COLUMNS(end) own = max(own, scores(row, column, end));
    vec4 largest = over_team(vec4(max(max(own.x, own.y), max(own.z, own.w))), false, 1);
    own = vec4(0);
    FOR_COLUMNS(end) own += exponential(difference(scores(row, column, end), largest));
    vec4 total = vec4(row_sum(own)), log_total = logarithm(total);
    if (ALLOWS_EMPTY && floatBitsToUint(total.x) == 0) total = vec4(1);
    FOR_COLUMNS(width) {
        vec4 margin = column < end ? difference(scores(row, column, end), largest) : -INFINITY;
        store_four(row, column, LOGARITHM ? margin - log_total : exponential(margin) / total);
    }
}

void backward(Row row) {
    vec4 own = vec4(0);
    FOR_COLUMNS(width) {
        vec4 g = four(row, G, column);
        own += before(width, column, LOGARITHM ? g : g * four(row, Y, column), vec4(0));
    }
    vec4 total = vec4(row_sum(own));
    FOR_COLUMNS(width) {
        vec4 g = four(row, G, column), y = four(row, Y, column);
        store_four(row, column, LOGARITHM ? g - exponential(y) * total : difference(g, total) * y);
    }
}

void main() {
    if (GRADIENT) backward(own_row());
    else forward(own_row());
}
