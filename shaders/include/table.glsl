// The table through which one dispatch covers many tensors. vulkan/chunks.py fills it in.

// One workgroup's share of one tensor. Offsets count quads: groups of four elements.
struct Chunk {
    uint elements;
    uint row;  // of scalars
    uint slot;  // among the partial sums or the norms
    uint gradient;
    uint mask;
    uint weights;
    uint average;
    uint states[3];
    // These count blocks of 256 elements.
    uint noise;
    uint scales[3];
};

layout(binding = 0, std430) restrict readonly buffer Chunks { Chunk chunks[]; };
// A dispatch that is too long for one submit runs in parts.
layout(push_constant) uniform Constants { uint first_group; };

Chunk own_chunk() {
    return chunks[first_group + gl_WorkGroupID.x];
}

// Every array is padded to whole quads, so the last one can be loaded and stored like the rest.
uint quads_in(Chunk chunk) {
    return (chunk.elements + 3) / 4;
}
