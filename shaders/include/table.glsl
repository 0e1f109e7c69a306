// The table through which one dispatch covers many tensors. vulkan/chunks.py fills it in.

// One workgroup's share of one tensor. Offsets count quads: groups of four elements.
struct Chunk {
    uint elements;
    uint row;
    uint weights;
    uint gradient;
    uint states[3];
    uint padding;
};

// The scalars of the code around every rule, as in _backend.py.
struct Shared {
    float gradient_factor;
    float l2;
    float shrink;
};

layout(binding = 0, std430) restrict readonly buffer Chunks { Chunk chunks[]; };

// Every array is padded to whole quads, so the last one needs no special case.
uint quads_in(Chunk chunk) {
    return (chunk.elements + 3) / 4;
}
