#version 450

// Sets the device's flag if an integer is out of range, so that the host need not read them all.

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint BYTES = 4;  // of an integer. Single bytes have no sign.
layout(constant_id = 2) const bool ARE_OFFSETS = false;  // They must also rise, and end at the highest.

// The number of the first check that has failed, or 0, and the two words of a wrong value.
layout(binding = 0, std430) buffer Flag { int failed, wrong_low, wrong_high; };
layout(binding = 1, std430) readonly buffer Values { int words[]; };

layout(push_constant) uniform Constants {
    uint first_group;
    uint offset, count;
    int number, lowest, highest, ignored;
};

int low_word(uint at) {
    return BYTES == 1 ? words[at / 4] >> at % 4 * 8 & 255 : words[at * BYTES / 4];
}

void main() {
    uint index = (first_group + gl_WorkGroupID.x) * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
    if (index >= count) return;
    int low = low_word(offset + index), high = BYTES == 8 ? words[2 * (offset + index) + 1] : low >> 31;
    bool is_right = high == low >> 31 && (low >= lowest && low <= highest || low == ignored);
    if (ARE_OFFSETS && index > 0 && low < low_word(offset + index - 1)) is_right = false;
    if (ARE_OFFSETS && index == count - 1 && low != highest) is_right = false;
    if (!is_right && atomicCompSwap(failed, 0, number) == 0) {
        wrong_low = low;
        wrong_high = high;
    }
}
