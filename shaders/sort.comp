#version 450

// One pass of a stable merge sort. A row is in sorted runs, and each element finds its place among
// WAYS neighbouring runs with a binary search in each. For the first k alone, runs are cut to k.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint WAYS = 8;
layout(constant_id = 2) const bool IS_FIRST = true;  // It reads values, which are runs of one.
layout(constant_id = 3) const bool IS_LAST = true;  // It writes only positions.
layout(constant_id = 4) const bool INTEGERS = false;
layout(constant_id = 5) const bool DESCENDING = false;
layout(constant_id = 6) const bool ONLY_FIRST = false;  // k is 1, so a plain search will do.

// Between passes an element is two words: its key, and its first position in the row.
layout(binding = 0, std430) writeonly buffer Target { uint target[]; };
layout(binding = 1, std430) readonly buffer Source { uint source[]; };

layout(push_constant) uniform Constants {
    uint first_group;
    uint rows;
    uint target_offset, target_width, target_run;
    uint source_offset, source_width, source_run;
};

// Its order is that of the values. The two zeros are equal, and all NaNs are above infinity.
uint key_at(uint at) {
    if (!IS_FIRST) return source[2 * at];
    uint bits = source[at], size = bits & 0x7fffffffu;
    uint of_float = size > 0x7f800000u ? 0xffffffffu : bits == size ? 0x80000000u + size : 0x80000000u - size;
    uint key = INTEGERS ? bits ^ 0x80000000u : of_float;
    return DESCENDING ? ~key : key;
}

uint position_at(uint line, uint own) {
    return IS_FIRST ? own : source[2 * (line + own) + 1];
}

void store(uint row, uint place, uint key, uint position) {
    uint at = target_offset + row * target_width + place;
    if (IS_LAST) {
        target[at] = position;
    } else {
        target[2 * at] = key;
        target[2 * at + 1] = position;
    }
}

// Of every target_width-th element, so that neighbouring invocations read neighbouring memory.
void find_first(uint index) {
    uint row = index / target_width, place = index % target_width;
    if (row >= rows) return;
    uint line = source_offset + row * source_width;
    uvec2 first = uvec2(0xffffffffu);
    for (uint own = place; own < source_width; own += target_width) {
        uvec2 found = uvec2(key_at(line + own), position_at(line, own));
        if (found.x < first.x || (found.x == first.x && found.y < first.y)) first = found;
    }
    store(row, place, first.x, first.y);
}

void merge(uint index) {
    uint row = index / source_width, own = index % source_width;
    if (row >= rows) return;
    uint line = source_offset + row * source_width, key = key_at(line + own);
    uint run = own / source_run, merged = run / WAYS, place = own % source_run;
    for (uint other = merged * WAYS; other < (merged + 1) * WAYS && place < target_run; other++) {
        uint start = min(other * source_run, source_width), low = start;
        uint high = other == run ? start : min(start + source_run, source_width);
        while (low < high) {
            uint middle = (low + high) / 2, found = key_at(line + middle);
            if (found < key || (found == key && other < run)) low = middle + 1;
            else high = middle;
        }
        place += low - start;
    }
    if (place < target_run) store(row, merged * target_run + place, key, position_at(line, own));
}

void main() {
    uint index = (first_group + gl_WorkGroupID.x) * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    if (ONLY_FIRST) find_first(index);
    else merge(index);
}
