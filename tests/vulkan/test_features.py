"""Optional features in users' kernels, and doing without them all."""

import numpy as np
import pytest
from helpers import (
    EVERYTHING,
    INCREMENT,
    ROOT,
    assert_close,
    normal,
    run,
    run_python,
    slow,
    snapshot,
)
from shapes import bare

import vkcompute as vkc
from vkcompute._vulkan.api import VERSION_1_1, VERSION_1_2, VERSION_1_3
from vkcompute._vulkan.shaders.compiler import find_compiler

HEAD = """#version 450
#extension GL_EXT_shader_explicit_arithmetic_types : enable
#extension GL_EXT_shader_16bit_storage : enable
#extension GL_EXT_shader_8bit_storage : enable
#extension GL_KHR_shader_subgroup_arithmetic : enable
#extension GL_EXT_shader_subgroup_extended_types_float16 : enable
layout(local_size_x = 4) in;
layout(binding = 0) buffer X { TYPE x[]; };
void main() { uint i = gl_LocalInvocationID.x; x[i] = TYPE(RESULT); }
"""
HALVES = ["storageBuffer16BitAccess", "shaderFloat16"]
# The features, the type in GLSL and in NumPy, and what becomes of [1, 2, 3, 4].
CASES = {
    "float16": (HALVES, "float16_t", "f2", "x[i] * x[i]", [1, 4, 9, 16]),
    "16-bit storage": (HALVES[:1], "int16_t", "i2", "-int(x[i])", [-1, -2, -3, -4]),
    "8-bit storage": (["storageBuffer8BitAccess"], "uint8_t", "u1", "uint(x[i]) * 2", [2, 4, 6, 8]),
    "int8": (["shaderInt8"], "int", "i4", "int8_t(x[i]) * int8_t(64)", [64, -128, -64, 0]),
    "subgroups": (["subgroupArithmetic"], "float", "f4", "subgroupAdd(x[i])", [10] * 4),
    "float16 subgroups": (
        [*HALVES, "subgroupArithmetic", "shaderSubgroupExtendedTypes"],
        *("float16_t", "f2", "subgroupMax(x[i])", [4] * 4),
    ),
}

BY_ADDRESS = """#version 450
#extension GL_EXT_buffer_reference : require
layout(local_size_x = 4) in;
layout(buffer_reference, std430) readonly buffer Source { float values[]; };
layout(buffer_reference, std430) buffer Target { float values[]; };
layout(push_constant) uniform Constants { float alpha; Source x; Target y; };
void main() { uint i = gl_LocalInvocationID.x; y.values[i] += alpha * x.values[i]; }
"""


def require(description, *features):
    if missing := [name for name in features if not description.has(name)]:
        pytest.skip(f"this device lacks {missing[0]}")


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_can_use_what_the_device_offers(gpu, narrowed, description, case):
    features, type_, dtype, result, expected = CASES[case]
    defines = dict(TYPE=type_, RESULT=result)
    with pytest.raises(vkc.ShaderError, match=f"needs .*the feature {features[0]}"):
        narrowed(**bare(description)).kernel(HEAD, defines=defines)
    require(description, *features)
    x = gpu.array([1, 2, 3, 4], dtype)
    gpu.kernel(HEAD, defines=defines)(x, groups=1)
    assert x.numpy().tolist() == expected


@pytest.mark.parametrize("case", ["float16", "8-bit storage"])
def test_the_length_of_a_narrow_array_leaves_out_its_padding(gpu, description, case):
    features, type_, dtype, *_ = CASES[case]
    require(description, *features)
    x = gpu.zeros(5, dtype)
    gpu.kernel(HEAD, defines=dict(TYPE=type_, RESULT="x.length()"))(x, groups=1)
    assert x.numpy().tolist() == [5, 5, 5, 5, 0]


def test_the_scalar_layout(gpu, description):
    require(description, "scalarBlockLayout")
    x = gpu.zeros(6)
    gpu.kernel("""#version 450
        #extension GL_EXT_scalar_block_layout : require
        layout(binding = 0, scalar) buffer X { vec3 x[]; };
        void main() { x[1] = vec3(1, 2, 3); }""")(x, groups=1)
    assert x.numpy().tolist() == [0, 0, 0, 1, 2, 3]


def test_a_buffer_reference_takes_an_array(gpu, description, spy):
    require(description, "bufferDeviceAddress")
    axpy, x, y, z = gpu.kernel(BY_ADDRESS), gpu.array(normal(4)), gpu.zeros(4), gpu.zeros(4)
    gpu.synchronize()
    calls = spy("vkCmdDispatch", "vkCmdPipelineBarrier")
    for source, target in [(x, y), (x, z), (y, z)]:
        axpy(groups=1, alpha=2, x=source, y=target)
    assert_close(z, 6 * normal(4))
    assert "".join(name[5] for name, _ in calls).startswith("DDPDP")

    replayed = gpu.capture(lambda values: axpy(groups=1, alpha=1, x=values, y=y))
    for _ in range(2):
        replayed(np.ones(4, np.float32))
    assert_close(y, 2 * normal(4) + 2)
    with pytest.raises(TypeError, match="x needs a device array"):
        axpy(groups=1, alpha=1, x=2**20, y=y)
    with pytest.raises(TypeError, match="y holds float32, not int32"):
        axpy(groups=1, alpha=1, x=x, y=gpu.zeros(4, np.int32))


def test_cooperative_matrices(gpu, description):
    require(description, "cooperativeMatrix", *HALVES)
    info, path = description.info, ROOT / "tests/fixtures/cooperative-product.spv"
    m, n, k, *_ = next(s for s in info.matrix_shapes if s[3:] == ("float16", "float32"))
    a, b, c = normal((m, k)).astype("f2"), normal((k, n), 1).astype("f2"), gpu.zeros((m, n))
    sizes = dict(M=m, N=n, K=k)
    product = gpu.kernel(path, constants={0: info.subgroup_size} | sizes)
    operands = gpu.array(a), gpu.array(b)
    # Validation layer 1.4.341 takes a cooperative load for a write that no barrier can cover.
    gpu.synchronize()
    product(*operands, c, groups=1)
    gpu.synchronize()
    assert_close(c, a.astype(float) @ b.astype(float), 1e-3)
    with pytest.raises(vkc.ShaderError, match="multiple of the subgroup size"):
        gpu.kernel(path, constants={0: info.subgroup_size + 1} | sizes)
    with pytest.raises(vkc.ShaderError, match=rf"of 12x{k} float16; .* {m}x{n}x{k} float16 to"):
        gpu.kernel(path, constants={0: info.subgroup_size} | sizes | dict(M=12))


@pytest.mark.parametrize(
    ("target", "version"), [("vulkan1.2", VERSION_1_2), ("vulkan1.3", VERSION_1_3)]
)
def test_newer_spirv_loads_where_the_device_takes_it(
    gpu, narrowed, description, tmp_path, target, version
):
    source, compiled = tmp_path / "k.comp", tmp_path / "k.spv"
    source.write_text(INCREMENT.replace("local_size_x = 64", "local_size_x_id = 3"))
    run(find_compiler(), "--target-env", target, "-o", compiled, source)
    with pytest.raises(vkc.ShaderError, match=r"up to 1\.3 here; .*--target-env vulkan1\.1"):
        narrowed(**bare(description)).kernel(compiled, constants={3: 32})
    if description.version < version:
        pytest.skip(f"this device is older than {target}")
    x = gpu.zeros(100)
    gpu.kernel(compiled, constants={3: 32})(x, groups=2)
    assert x.numpy().sum() == 64
    with pytest.raises(vkc.ShaderError, match="65536 invocations"):
        gpu.kernel(compiled, constants={3: 2**16})


def test_features_come_through_extensions_on_vulkan_1_1(gpu):
    code = f"""
        import vkcompute as vkc, vkcompute._vulkan.instance as instance
        instance.VERSION_1_3 = {VERSION_1_1}
        gpu = vkc.Compute()
        x, y = gpu.array([1.0, 2, 3, 4]), gpu.zeros(4)
        if "bufferDeviceAddress" in gpu._backend.info.features:
            gpu.kernel({BY_ADDRESS!r})(groups=1, alpha=2, x=x, y=y)
        else:
            y = 2 * x
        print(y.numpy().tolist(), "maintenance4" in gpu._backend.info.features)
    """
    result = run_python(code, VKCOMPUTE_DEVICE=gpu.device)
    assert (result.stdout, result.stderr) == ("[2.0, 4.0, 6.0, 8.0] False\n", "")


def test_one_variable_forces_bare_vulkan_1_1(gpu):
    code = """
        import vkcompute as vkc, vkcompute._cli.main as cli
        gpu = vkc.Compute()
        w, device = gpu.array([1.0, 2]), gpu._backend.device
        vkc.optim.Adam([w], lr=0.5, max_grad_norm=1).step(gradients=[w * w])
        print(w.numpy().round(4), gpu.stats().dispatches, device.description.version)
        cli.main(["info"])
    """
    output = run_python(code, VKCOMPUTE_DEVICE=gpu.device, VKCOMPUTE_BARE=1).stdout
    assert output.startswith(f"[0.5 1.5] 4 {VERSION_1_1}\n")
    assert output.count("features: ") == output.count("features: none") > 0


@pytest.mark.parametrize(
    ("name", "dtype", "state_dtype"),
    [
        ("Adam", np.float32, "int8"),
        slow("Adam", np.float16, "bfloat16"),
        slow("LAMB", np.float32, "float32"),
        slow("Adafactor", np.float32, "float32"),
    ],
)
def test_wide_loads_change_no_bit(gpu, monkeypatch, name, dtype, state_dtype):
    def trained():
        p = gpu.array(normal((301, 444)), dtype)
        optimizer = vkc.optim.get(name, [p], state_dtype=state_dtype, **EVERYTHING)
        with gpu.profile() as kernels:
            for step in range(3):
                optimizer.step(gradients=[gpu.array(normal(p.shape, step), dtype)])
        return any(kernel.endswith("-wide") for kernel in kernels), snapshot(optimizer)

    is_wide, bits = trained()
    if not is_wide:
        pytest.skip("only a software driver with 64-bit integers has them")
    monkeypatch.setattr("vkcompute._kernels.update.tables.WIDE_SHADERS", ())
    assert trained() == (False, bits)
