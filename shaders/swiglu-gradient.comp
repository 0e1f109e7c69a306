#version 450
#extension GL_GOOGLE_include_directive : require

// Both gradients of silu(gate) · up in one pass. A row of the target has the gate's, and then up's.

#include "include/rows.glsl"

const uint GATE = 1, UP = 2, G = 3;

void main() {
    Row first = own_row(), second = first;
    second.starts.x += width;
    FOR_COLUMNS(width) {
        vec4 gate = four(first, GATE, column), opened = four(first, G, column) * sigmoid(gate);
        store_four(first, column, opened * (1.0 + gate * sigmoid(-gate)) * four(first, UP, column));
        store_four(second, column, opened * gate);
    }
}
