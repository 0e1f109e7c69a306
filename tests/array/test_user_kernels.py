"""Users' own shaders."""

import gc

import numpy as np
import pytest
from helpers import INCREMENT, assert_close, counted, f32, normal

import vkcompute as vkc
from vkcompute._vulkan.shaders.compiler import Source, compile_glsl

AXPY = """
#version 450
layout(local_size_x = 64) in;
layout(binding = 3) buffer Y { float y[]; };
layout(binding = 1) readonly buffer X { float x[]; };
layout(push_constant) uniform Constants { float alpha; uint n; };
void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < n) y[i] += alpha * x[i];
}
"""


@pytest.mark.parametrize("form", ["text", "path", "str", "spv", "windows"])
def test_sources(gpu, tmp_path, form):
    path = tmp_path / ("k.spv" if form == "spv" else "a kernel.glsl")
    content = {
        "spv": lambda: compile_glsl(Source(AXPY.encode())),
        "windows": lambda: AXPY.replace("\n", "\r\n").encode("utf-8-sig"),
    }
    path.write_bytes(content.get(form, AXPY.encode)())
    kernel = gpu.kernel({"text": AXPY, "str": str(path)}.get(form, path))
    x, y = gpu.array(normal(100)), gpu.array(normal(100, 1))
    assert counted(gpu, lambda: kernel(x, y, groups=(2, 1, 1), alpha=2, n=100)).dispatches == 1
    assert_close(y, normal(100, 1) + 2 * normal(100))


def test_push_constants_of_every_layout_and_a_uniform_buffer(gpu):
    kernel = gpu.kernel("""#version 450
        layout(local_size_x = 1) in;
        layout(binding = 0) writeonly buffer Out { float o[]; };
        layout(binding = 1) uniform In { vec4 u; };
        layout(push_constant) uniform C {
            int i; vec3 v; bool b; float a[2]; mat2x3 m; layout(row_major) mat2 r;
        };
        void main() {
            o[0] = i; o[1] = v.z; o[2] = float(b); o[3] = a[1];
            o[4] = m[1][2]; o[5] = r[0][1]; o[6] = u.w;
        }""")
    out = gpu.zeros(7)
    matrices = dict(m=[[0, 0, 0], [0, 0, 5]], r=[[0, 6], [0, 0]])
    kernel(
        out, gpu.array([0.0, 0, 0, 7]), groups=1, i=-1, v=(0, 0, 2), b=True, a=[0, 4], **matrices
    )
    assert out.numpy().tolist() == [-1, 2, 1, 4, 5, 6, 7]


def test_a_kernel_sees_only_its_own_array(gpu):
    before, x, after = (gpu.zeros(n) for n in (64, 65, 64))
    gpu.kernel(INCREMENT)(x, groups=10)
    assert [a.numpy().sum() for a in (before, x, after)] == [0, 65, 0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c, x: dict(arrays=[x]), TypeError, r"2 arrays \(X, Y\), not 1"),
        (lambda c, x: dict(arrays=[x, f32([1])]), TypeError, "Y needs a device array"),
        (lambda c, x: dict(arrays=[x, c.zeros(1, "i4")]), TypeError, "float32, not int32"),
        (lambda c, x: dict(arrays=[x, c.zeros(0)]), ValueError, "has 0"),
        (lambda c, x: dict(arrays=[x, vkc.Compute("cpu").zeros(1)]), ValueError, "another device"),
        (lambda c, x: dict(beta=1), TypeError, "no push constant 'beta'"),
        (lambda c, x: dict(alpha=None), TypeError, r"\['alpha'\]"),
        (lambda c, x: dict(alpha="2"), TypeError, "alpha"),
        (lambda c, x: dict(alpha=[1, 2]), ValueError, "shape"),
        (lambda c, x: dict(alpha=1e300), ValueError, "range of float32"),
        (lambda c, x: dict(n=1.5), TypeError, "uint32"),
        (lambda c, x: dict(n=-1), ValueError, "range of uint32"),
        (lambda c, x: dict(groups=1.5), TypeError, "groups"),
        (lambda c, x: dict(groups=(1, -1)), ValueError, "groups"),
        (lambda c, x: dict(groups=(1, 1, 1, 1)), ValueError, "groups"),
        (lambda c, x: dict(groups=2**32), ValueError, "limit"),
    ],
)
def test_wrong_arguments_are_refused_before_the_dispatch(gpu, change, error, message):
    kernel, x = gpu.kernel(AXPY), gpu.zeros(1)
    arguments = dict(arrays=[x, x], groups=1, alpha=1, n=1) | change(gpu, x)
    arrays, before = arguments.pop("arrays"), gpu.stats().dispatches
    with pytest.raises(error, match=message):
        kernel(*arrays, **{key: value for key, value in arguments.items() if value is not None})
    assert gpu.stats().dispatches == before


def test_an_unsigned_buffer_takes_any_bits_but_no_wider_type(gpu):
    kernel, x = gpu.kernel(INCREMENT.replace("float", "uint").replace("1.0", "1")), gpu.zeros(1)
    kernel(x, groups=1)
    assert x.numpy().view(np.uint32) == 1
    with pytest.raises(TypeError, match="uint32, not int64"):
        kernel(gpu.zeros(1, np.int64), groups=1)


def test_an_array_beyond_the_binding_range_is_refused(narrowed):
    gpu = narrowed(dict(storage_range=4096))
    with pytest.raises(ValueError, match=r"4,096 bytes.*4,100"):
        gpu.kernel(INCREMENT)(gpu.zeros(1025), groups=1)


@pytest.mark.parametrize(
    ("declaration", "use", "message"),
    [
        ("layout(set = 1, binding = 0) buffer B { float b; };", "b = 1;", "set 0"),
        ("layout(binding = 0) buffer B { float b; } all[2];", "all[1].b = 1;", "array of buffers"),
        ("layout(binding = 0, r32f) uniform image2D i;", "imageSize(i);", "images"),
        ("shared float s[1 << 20];", "s[0] = 1;", "4194304 bytes of shared memory"),
        ("layout(constant_id = 0) const int N = 99999; shared int s[2 * N];", "s[0]++;", "shared"),
        ("layout(push_constant) uniform C { float c[2000]; };", "c[0];", "push constants"),
        ("layout(local_size_x = 1024, local_size_y = 1024) in;", "", "1048576 invocations"),
        ("#extension GL_ARB_shader_clock : require", "clock2x32ARB();", "capability 5055"),
    ],
)
def test_interfaces_that_cannot_be_served(gpu, declaration, use, message):
    with pytest.raises(vkc.ShaderError, match=message):
        gpu.kernel(f"#version 450\n{declaration}\nvoid main() {{ {use} }}")


FOREIGN = """#version 450
layout(local_size_x_id = 0) in;
layout(constant_id = 7) const float GAIN = 1.0;
layout(constant_id = 2) const bool NEGATE = false;
layout(constant_id = 3) const int SHIFT = 0;
layout(binding = 0) writeonly buffer Out { TYPE o[]; };
shared float tile[gl_WorkGroupSize.x * 4];
void main() {
    tile[gl_LocalInvocationID.x] = (NEGATE ? -GAIN : GAIN) * N + SHIFT;
    o[gl_GlobalInvocationID.x] = tile[gl_LocalInvocationID.x];
}
"""
DEFINES = {"TYPE": "float", "N": 4}


@pytest.mark.parametrize(
    ("constants", "expected"),
    [({}, 4), ({7: 0.5}, 2), ({"GAIN": 2, "NEGATE": True}, -8), ({"SHIFT": np.int64(-5)}, -1)],
)
def test_defines_and_constants_by_id_or_by_name(gpu, constants, expected, caplog):
    out = gpu.zeros(128)
    gpu.kernel(FOREIGN, defines=DEFINES, constants={0: 32} | constants)(out, groups=4)
    assert out.numpy().tolist() == [expected] * 128
    assert not caplog.text


def test_macros_with_arguments_without_a_value_and_from_booleans(gpu):
    x, defines = gpu.zeros(1), {"TWICE(v)": "(2 * (v))", "BARE": None, "OFF": False}
    source = INCREMENT.replace("void", "#if !defined(BARE) || OFF\n#error\n#endif\nvoid")
    gpu.kernel(source.replace("1.0", "TWICE(3.0)"), defines=defines)(x, groups=1)
    assert float(x) == 6


def test_a_workgroup_size_that_was_never_given_is_pointed_out(gpu, caplog):
    out = gpu.zeros(128)
    source = FOREIGN.replace("local_size_x_id = 0", "local_size_x_id = 0, local_size_y = 2")
    gpu.kernel(source, defines=DEFINES | {"N": 1})(out, groups=4)
    assert out.numpy().sum() == 4
    assert "constants={0: size}" in caplog.text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(constants={"GAN": 1}), ValueError, r"no specialization constant 'GAN'.*7 \('GAIN'\)"),
        (dict(constants={7: 1, "GAIN": 2}), ValueError, "by its id and by its name"),
        (dict(constants={0: 1.5}), TypeError, "constant 0 is of type uint32"),
        (dict(constants={0: -1}), ValueError, "range of uint32"),
        (dict(constants={2: 2}), ValueError, "range of bool"),
        (dict(constants={0: 0}), vkc.ShaderError, "empty workgroup"),
        (dict(constants={0: 2**20}), vkc.ShaderError, "16777216 bytes of shared memory"),
        (dict(constants=[32]), TypeError, "constants must be a dict"),
        (dict(defines={"TYPE": "float"}), vkc.ShaderError, "'N' : undeclared"),
        (dict(defines={"N=4": 1}), ValueError, "not a name"),
        (dict(defines={"N": [4]}), TypeError, "number or text"),
        (dict(defines={"N": "4\n5"}), ValueError, "one line"),
    ],
)
def test_wrong_defines_and_constants_are_named(gpu, options, error, message):
    with pytest.raises(error, match=message):
        gpu.kernel(FOREIGN, **dict(defines=DEFINES) | options)


def test_compiled_code_takes_constants_but_no_defines(gpu, tmp_path):
    path, out = tmp_path / "k.spv", gpu.zeros(8)
    path.write_bytes(compile_glsl(Source(FOREIGN.encode(), defines=("TYPE=float", "N=3"))))
    gpu.kernel(path, constants={0: 8})(out, groups=1)
    assert out.numpy().tolist() == [3] * 8
    with pytest.raises(ValueError, match="compiled already"):
        gpu.kernel(path, defines=DEFINES)


def test_the_cpu_cannot_run_glsl():
    with pytest.raises(vkc.Error, match="needs a Vulkan device"):
        vkc.Compute("cpu").kernel(INCREMENT)


def test_a_kernel_and_its_arrays_may_go_while_queued(gpu):
    y = gpu.zeros(4)
    gpu.kernel(AXPY)(gpu.array(f32([1, 2, 3, 4])), y, groups=1, alpha=1, n=4)
    gpu.array(f32([9, 9, 9, 9]))
    assert y.numpy().tolist() == [1, 2, 3, 4]


@pytest.mark.slow
def test_structs_survive_garbage_collection(gpu, vk, monkeypatch):
    def collecting(real):
        return lambda *arguments: (gc.collect(0), bytearray(4096), real(*arguments))[-1]

    for kind in ("ShaderModule", "DescriptorSetLayout", "PipelineLayout", "ComputePipelines"):
        monkeypatch.setattr(vk, f"vkCreate{kind}", collecting(getattr(vk, f"vkCreate{kind}")))
    x = gpu.zeros(1)
    for _ in range(200):
        gpu.kernel(INCREMENT)(x, groups=1)
        gpu.synchronize()
    assert float(x) == 200


def test_finished_work_gives_its_descriptor_sets_back(gpu, spy):
    increment, x = gpu.kernel(INCREMENT), gpu.zeros(1)
    calls = spy("vkAllocateDescriptorSets", "vkResetDescriptorPool")
    increment(x, groups=1)
    assert float(x) == 1
    assert [name for name, _ in calls[-2:]] == ["vkAllocateDescriptorSets", "vkResetDescriptorPool"]
