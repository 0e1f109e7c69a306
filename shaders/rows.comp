#version 450

// Gathers rows of a table, or adds rows to it. Vulkan has no atomic sum of floats, so before a sum
// the equal indices are linked into chains, and the first of each chain adds them all, in order.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint MODE = 0;
layout(constant_id = 2) const bool QUADS = false;  // whether all rows are whole, aligned quads

const uint GATHER = 0, LINK = 1, SCATTER_ADD = 2;
const uint FOLLOWS = 0x80000000u;  // A link holds this flag, and the next position or else 0.

layout(binding = 0, std430) buffer Target { uint target_words[]; };
layout(binding = 0, std430) buffer TargetQuads { uvec4 target_quads[]; };
layout(binding = 1, std430) readonly buffer Source { uint source_words[]; };
layout(binding = 1, std430) readonly buffer SourceQuads { uvec4 source_quads[]; };
layout(binding = 2, std430) readonly buffer Indices { uint indices[]; };
layout(binding = 3, std430) readonly buffer Links { uint links[]; };

layout(push_constant) uniform Constants {
    uint first_group;
    uint count, width, row_stride;
    uint first_row, table_rows;  // the part of the table that is bound
    uint target_offset, source_offset, indices_offset;
};

uint link(uint position) {
    uint own = indices[indices_offset + position], follows = 0, next = 0;
    for (uint other = count; other-- > 0;) {
        bool same = indices[indices_offset + other] == own;
        if (same && other > position) next = other;
        if (same && other < position) follows = FOLLOWS;
    }
    return follows | next;
}

uvec4 load_source(uint row, uint column) {
    uint at = source_offset + row * row_stride + column;
    if (QUADS) return source_quads[at / 4];
    return uvec4(source_words[at]);
}

void main() {
    uint index = (first_group + gl_WorkGroupID.x) * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    if (MODE == LINK) {
        if (index < count) target_words[index] = link(index);
        return;
    }
    uint step = QUADS ? 4 : 1, position = index / (width / step);
    uint column = index * step - position * width;
    if (position >= count) return;
    uint row = indices[indices_offset + position] - first_row;
    if (row >= table_rows) return;

    uint at = target_offset + (MODE == GATHER ? position : row) * row_stride + column;
    uvec4 result;
    if (MODE == GATHER) {
        result = load_source(row, column);
    } else {
        if (links[position] >= FOLLOWS) return;
        vec4 sum = vec4(0);
        do {
            sum += uintBitsToFloat(load_source(position, column));
            position = links[position] & ~FOLLOWS;
        } while (position != 0);
        if (QUADS) result = target_quads[at / 4];
        else result = uvec4(target_words[at]);
        result = floatBitsToUint(uintBitsToFloat(result) + sum);
    }
    if (QUADS) target_quads[at / 4] = result;
    else target_words[at] = result.x;
}
