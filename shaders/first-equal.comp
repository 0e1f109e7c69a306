#version 450

// For each index in a list, the first position that has the same one. It goes through a hash table,
// so its cost does not depend on the range of the indices. Where an index lands in that table
// depends on timing, but the result does not.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const bool LOOKS_UP = false;  // after all have been entered

// The key is the index plus 1, and the position is inverted, so that both can start as 0.
struct Slot {
    uint key, inverted_position;
};

layout(binding = 0, std430) restrict readonly buffer Indices { uint indices[]; };
layout(binding = 1, std430) restrict buffer Slots { Slot slots[]; };
layout(binding = 2, std430) restrict writeonly buffer Firsts { uint firsts[]; };
layout(binding = 3, std430) restrict writeonly buffer Unique { uint unique[]; };
layout(push_constant) uniform Constants { uint first_group, count, slot_bits; };

void main() {
    uint position = (first_group + gl_WorkGroupID.x) * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    if (position >= count) return;
    uint key = indices[position] + 1, slot = key * 0x9e3779b9u;
    slot = (slot ^ slot >> 15) * 0x85ebca6bu >> 32 - slot_bits;
    while (true) {
        uint found = LOOKS_UP ? slots[slot].key : atomicCompSwap(slots[slot].key, 0, key);
        if (found == key || found == 0) break;
        slot = slot + 1 & (1u << slot_bits) - 1;
    }
    if (LOOKS_UP) {
        uint first = ~slots[slot].inverted_position;
        firsts[position] = first;
        unique[position] = first == position ? key - 1 : ~0u;
    } else {
        atomicMax(slots[slot].inverted_position, ~position);
    }
}
