"""Finding, choosing and doing without a device."""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import NO_DRIVER, f32, run, run_python
from shapes import bare

import vkcompute as vkc
from vkcompute._engine.devices import choose
from vkcompute._engine.runtime import runtime
from vkcompute._vulkan.description import Limits
from vkcompute._vulkan.instance import Instance
from vkcompute._vulkan.loader import candidates
from vkcompute._vulkan.logical_device import Device

PRESENT = [
    vkc.DeviceInfo(index, name, kind, 2**30, "")
    for index, (name, kind) in enumerate(
        [("llvmpipe", "software"), ("AMD Radeon 780M", "integrated"), ("AMD RX 7600", "discrete")]
    )
]


@pytest.mark.parametrize(
    ("name", "index"),
    [("vulkan", 2), ("auto", 2), ("vulkan:0", 0), ("780m", 1), ("amd", 2), ("1", 1), ("7600", 2)],
)
def test_choice(name, index):
    assert choose(name, PRESENT).index == index


@pytest.mark.parametrize("name", ["nvidia", "vulkan:3", "vulkan:-1", ""])
def test_an_unknown_name_lists_the_devices(name):
    with pytest.raises(vkc.NoDeviceError, match=r"llvmpipe.*780M.*7600") as error:
        choose(name, PRESENT)
    assert isinstance(error.value, ValueError)


def test_all_the_names_of_a_device_share_it(gpu):
    (info,) = (info for info in vkc.devices() if f"vulkan:{info.index}" == gpu.device)
    assert info.kind in ("discrete", "integrated", "virtual", "software")
    assert info.memory > 0
    for name in (info, gpu.device, info.name.upper()):
        assert vkc.Compute(name)._backend is gpu._backend
    with pytest.raises(TypeError, match="device must be"):
        vkc.Compute(0)


def test_the_environment_replaces_only_the_defaults(gpu, monkeypatch):
    monkeypatch.setenv("VKCOMPUTE_DEVICE", "cpu")
    assert vkc.Compute().backend == vkc.optim.Adam([f32([1])]).compute.backend == "cpu"
    assert vkc.Compute("vulkan").backend == vkc.Compute("auto").backend == "vulkan"


WITHOUT_VULKAN = """
    import numpy as np, vkcompute as vkc
    assert vkc.devices() == []
    p = np.ones(1, np.float32)
    for _ in range(2):
        optimizer = vkc.optim.SGD([p], lr=1)
        optimizer.step(gradients=[[2]])
    assert (optimizer.compute.backend, p[0]) == ("cpu", -3)
    for strict in (vkc.Compute, lambda: vkc.optim.SGD([p], device="vulkan")):
        try:
            strict()
        except vkc.NoDeviceError as error:
            print(error)
"""


def test_no_driver():
    result = run_python(WITHOUT_VULKAN, **NO_DRIVER)
    assert result.stdout.count("install") >= 2
    assert result.stderr.count("runs on the CPU") == 1


def test_a_driver_without_its_hardware(gpu):
    icd = next(Path("/usr/share/vulkan/icd.d").glob("intel_icd*.json"), None)
    if icd is None or Path("/dev/dri").exists():
        pytest.skip("needs Mesa's Intel driver on a machine with no GPU")
    result = run_python(
        WITHOUT_VULKAN, **NO_DRIVER | dict(VK_ICD_FILENAMES=icd, VK_DRIVER_FILES=icd)
    )
    assert result.stdout.count("found no device") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="moves the loader as Linux has it")
def test_the_loader_is_found_in_the_sdk(gpu, tmp_path):
    shutil.copytree(Path(sys.modules["vulkan"].__file__).parent, tmp_path / "vulkan")
    module = tmp_path / "vulkan/_vulkan.py"
    module.write_text(module.read_text().replace("libvulkan.so.1", "absent.so"))
    (tmp_path / "lib").mkdir()
    loaded = re.search(r"\S*/libvulkan\.so\S*", Path("/proc/self/maps").read_text())[0]
    (tmp_path / "lib/libvulkan.so.1").symlink_to(loaded)
    code = "import vkcompute as vkc; print(bool(vkc.devices()))"
    assert run_python(code, cwd=tmp_path, VULKAN_SDK=None).stdout == "False\n"
    assert run_python(code, cwd=tmp_path, VULKAN_SDK=tmp_path).stdout == "True\n"


def test_where_macos_and_windows_keep_the_loader(tmp_path, monkeypatch):
    monkeypatch.setenv("VULKAN_SDK", "/sdk")
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path))
    (tmp_path / "VulkanSDK/1.4.0/macOS").mkdir(parents=True)
    prefixes = ["/sdk", "/opt/homebrew", "/usr/local", tmp_path / "VulkanSDK/1.4.0/macOS"]
    assert {Path(p, "lib/libvulkan.1.dylib") for p in prefixes} <= set(candidates("darwin"))
    assert Path("/sdk/Bin/vulkan-1.dll") in candidates("win32")


def test_auto_passes_over_a_device_with_too_few_buffers(description, monkeypatch, caplog):
    small = replace(description, limits=Limits(), info=replace(description.info, index=0))
    monkeypatch.setattr(runtime, "descriptions", lambda: [small])
    assert vkc.Compute("auto").backend == "cpu"
    assert "allows 4 storage buffers" in caplog.text


def test_the_portability_subset_is_enabled_where_it_is_offered(vk, description, monkeypatch):
    name, seen = "VK_KHR_portability_subset", []

    def create(physical, info, allocator, output):
        names = info.ppEnabledExtensionNames
        seen.append([vk.text(names[i]) for i in range(info.enabledExtensionCount)])
        return 0

    monkeypatch.setattr(vk, "vkCreateDevice", create)
    for offered in (True, False):
        Device(vk, replace(description, **bare(description), is_portability_subset=offered))
    assert seen == [[name], []]


def test_no_loader(tmp_path):
    (tmp_path / "vulkan.py").write_text("raise OSError('Cannot find Vulkan SDK version')")
    result = run_python(WITHOUT_VULKAN, cwd=tmp_path)
    assert result.stdout.count("loader was not found") == 2
    assert result.stderr.count("runs on the CPU") == 1


def test_the_binding_is_imported_only_for_vulkan():
    result = run_python("""
        import sys, numpy as np, vkcompute as vkc
        vkc.optim.Adam([np.ones(1, "f4")], device="cpu").step(gradients=[[1]])
        print({"vulkan", "torch"} & set(sys.modules))
    """)
    assert result.stdout == "set()\n"


def test_auto_says_once_that_a_software_driver_is_slow(gpu):
    result = run_python("import vkcompute as vkc; vkc.Compute('auto'); vkc.Compute('auto')")
    software = all(info.kind == "software" for info in vkc.devices())
    assert result.stderr.count('"cpu" is faster') == software


def test_info(gpu):
    output = run(sys.executable, "-m", "vkcompute", "info").stdout
    assert gpu.name in output
    assert "Chosen: vulkan:" in output
    wrong = run(sys.executable, "-m", "vkcompute", "info", "--device", "nope", check=False)
    assert (wrong.returncode, "no device matches" in wrong.stderr) == (1, True)


@pytest.mark.parametrize(
    ("platform", "advice"), [("linux", "apt install"), ("darwin", "brew"), ("win32", "Windows")]
)
def test_info_says_what_to_install(platform, advice):
    code = f"""
        import sys, vulkan, vkcompute._cli.main as cli
        sys.platform = {platform!r}
        cli.main(["info"])
    """
    output = run_python(code, **NO_DRIVER).stdout
    assert advice in output
    assert "Chosen: cpu" in output


@pytest.mark.parametrize("offered", [False, True])
def test_portability_is_asked_for_only_where_it_is_offered(vk, monkeypatch, offered):
    name, seen = "VK_KHR_portability_enumeration", []
    extensions = vk.ffi.new("VkExtensionProperties[]", [(name.encode(),)] * offered)

    def create(info, allocator, output):
        names = info.ppEnabledExtensionNames
        seen.append((info.flags, [vk.text(names[i]) for i in range(info.enabledExtensionCount)]))
        return 0

    monkeypatch.delenv("VKCOMPUTE_VALIDATE")
    monkeypatch.setattr(vk, "enumerate", lambda *arguments: extensions)
    monkeypatch.setattr(vk, "vkCreateInstance", create)
    Instance(vk)
    assert seen == [(1, [name]) if offered else (0, [])]


@pytest.mark.validated
def test_another_layers_look_up_is_no_validation_error(gpu, vk, validation_messages):
    vk.vkGetDeviceProcAddr(gpu._backend.device.handle, b"vkGetPhysicalDeviceProperties")
    assert not validation_messages


def test_the_validation_layer_is_heard(gpu, vk, validation_messages):
    device = gpu._backend.device
    device.destroy("Fence", device.create("Fence", vk.struct("VkFenceCreateInfo", flags=0x80)))
    assert any("VkFenceCreateInfo" in message for message in validation_messages)
    validation_messages.clear()
