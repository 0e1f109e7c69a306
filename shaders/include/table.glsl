// The table through which one dispatch covers many tensors. _kernels/update/tables.py fills it in.

// A stretch of a tensor, or one workgroup's share of that. Offsets count vec4s.
struct Chunk {
    uint elements;
    uint row;  // of hyperparameters
    uint slot;  // among the partial sums or the norms
    uint noise;  // where its random numbers start, in blocks of 256 elements
    // Only whole-tensor rules use the next five.
    uint start;  // its first element's place in the tensor
    uint partial;  // its first among their partial sums; adafactor-factors.comp has its own use
    uint matrices, height, width;
    uint position;  // of a stretch, its first workgroup; of a chunk, its place in the stretch
    uint gradient;
    uint mask;
    uint weights;
    uint average;
    uint states[3];
    uint scales[3];  // These count blocks.
};

// The stretches come first, and then the index of each workgroup's stretch. So when a tensor moves,
// only its own entry changes.
layout(binding = 0, std430) restrict readonly buffer Stretches { Chunk stretches[]; };
layout(binding = 0, std430) restrict readonly buffer Owners { uint owners[]; };
// A dispatch that is too long for one submit runs in parts.
layout(push_constant) uniform Constants { uint first_group, first_owner, chunk_elements; };

// Its position is that of this workgroup within it.
Chunk own_stretch() {
    uint group = first_group + gl_WorkGroupID.x;
    Chunk stretch = stretches[owners[first_owner + group]];
    stretch.position = group - stretch.position;
    return stretch;
}

Chunk own_chunk() {
    Chunk c = own_stretch();
    uint start = c.position * chunk_elements, vec4s = start / 4, blocks = start / 256;
    uint first_two = FACTORED ? 0 : vec4s;
    return Chunk(
        min(c.elements - start, chunk_elements), c.row, c.slot, c.noise + blocks,
        c.start + start, c.partial + c.position, c.matrices, c.height, c.width, c.position,
        c.gradient + vec4s, c.mask + vec4s, c.weights + vec4s, c.average + vec4s,
        uint[](c.states[0] + first_two, c.states[1] + first_two, c.states[2] + vec4s),
        uint[](c.scales[0] + blocks, c.scales[1] + blocks, c.scales[2] + blocks));
}

// Every array is padded to whole vec4s, so the last one can be loaded and stored like the rest.
uint vec4s_in(Chunk chunk) {
    return (chunk.elements + 3) / 4;
}
