// Adam with 16-byte loads, for wgpu. Every size in the benchmark is a multiple of four.

@group(0) @binding(0) var<storage, read_write> w: array<vec4f>;
@group(0) @binding(1) var<storage, read> g: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> m: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> v: array<vec4f>;
@group(0) @binding(4) var<uniform> scalars: vec4f; // the step size, then epsilon

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let i = id.y * groups.x * 256 + id.x;
    if i >= arrayLength(&w) {
        return;
    }
    let gradient = g[i];
    let mean = 0.9 * m[i] + 0.1 * gradient;
    let square = 0.999 * v[i] + 0.001 * gradient * gradient;
    m[i] = mean;
    v[i] = square;
    w[i] -= scalars.x * mean / (sqrt(square) + scalars.y);
}
