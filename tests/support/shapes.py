"""Descriptions of other devices, laid over the real one."""

from dataclasses import replace

from vkcompute._vulkan.api import VERSION_1_1
from vkcompute._vulkan.description import Limits, MemoryFlags, MemoryType

LOCAL, VISIBLE, COHERENT, CACHED = MemoryFlags
MIB, GIB = 2**20, 2**30


def memory(description, kind, heaps, *types):
    """Each type is (flags, heap). All are served by the real device's best host memory."""
    real = next(t for t in description.memory_types if VISIBLE | COHERENT | CACHED in t.flags)
    # The real device's budget is for other heaps than these.
    features = tuple(name for name in description.info.features if name != "memoryBudget")
    return dict(
        info=replace(description.info, kind=kind, features=features),
        heap_sizes=tuple(heaps),
        memory_types=tuple(MemoryType(real.type_index, flags, heap) for flags, heap in types),
    )


def discrete(description, video_memory=1024 * MIB):
    return memory(
        description,
        "discrete",
        [256 * MIB, video_memory, 2048 * MIB],
        (LOCAL | VISIBLE | COHERENT, 0),
        (LOCAL, 1),
        (VISIBLE | COHERENT, 2),
        (VISIBLE | COHERENT | CACHED, 2),
    )


def apu(description):
    """As AMD's Windows driver shows one: two small carve-outs, and the host's memory."""
    return memory(
        description,
        "integrated",
        [256 * MIB, 8 * GIB, 256 * MIB],
        (LOCAL, 0),
        (VISIBLE | COHERENT, 1),
        (LOCAL | VISIBLE | COHERENT, 2),
        (VISIBLE | COHERENT | CACHED, 1),
    )


def linux_apu(description):
    """As RADV shows one: two thirds of the memory count as the GPU's, and are uncached."""
    types = (LOCAL, 1), (LOCAL | VISIBLE | COHERENT, 1), (VISIBLE | COHERENT | CACHED, 0)
    return memory(description, "integrated", [4 * GIB, 8 * GIB], *types)


def partial_bar(description, unit=GIB):
    """A card of 24 units, 16 of which the host can see."""
    return memory(
        description,
        "discrete",
        [8 * unit, 32 * unit, 16 * unit],
        (LOCAL, 0),
        (VISIBLE | COHERENT, 1),
        (LOCAL | VISIBLE | COHERENT, 2),
        (VISIBLE | COHERENT | CACHED, 1),
    )


def resizable_bar(description):
    """All of the card can be mapped, and there is a plain type for the same memory."""
    return memory(
        description,
        "discrete",
        [8 * GIB, 16 * GIB],
        (LOCAL | VISIBLE | COHERENT, 0),
        (LOCAL, 0),
        (VISIBLE | COHERENT | CACHED, 1),
    )


def intel_mac(description):
    """A Radeon under MoltenVK, with Metal's private, shared and managed memory."""
    types = (LOCAL, 0), (VISIBLE | COHERENT | CACHED, 1), (LOCAL | VISIBLE | CACHED, 0)
    return memory(description, "discrete", [8 * GIB, 16 * GIB], *types) | dict(is_moltenvk=True)


def bare(description):
    return dict(version=VERSION_1_1, info=replace(description.info, features=(), matrix_shapes=()))


def with_matrix_units(description):
    """A card under NVIDIA's driver, whose defaults use the cooperative matrices that there are."""
    return discrete(description) | dict(driver_id=4)


def software(description):
    return dict(info=replace(description.info, kind="software"))


SHAPES = {
    "real": lambda d: {},
    "discrete": discrete,
    "apu": apu,
    "linux apu": linux_apu,
    "partial bar": partial_bar,
    "resizable bar": resizable_bar,
    "intel mac": intel_mac,
    "only mappable": lambda d: memory(
        d,
        "discrete",
        [1024 * MIB] * 2,
        (LOCAL | VISIBLE | COHERENT, 0),
        (VISIBLE | COHERENT | CACHED, 1),
    ),
    "non-coherent": lambda d: memory(d, "integrated", [1024 * MIB], (LOCAL | VISIBLE | CACHED, 0)),
    # The least that the specification allows, but for the 30 buffers of Roadmap 2022.
    "least limits": lambda d: discrete(d) | dict(limits=Limits(storage_buffers=30)),
    "no extensions": bare,
    "4 workgroups": lambda d: dict(limits=dict(workgroup_count=(4, 1, 1))),
    "tiny ranges": lambda d: dict(limits=dict(storage_range=4096, allocation_size=16384)),
    "tiny and discrete": lambda d: discrete(d) | dict(limits=dict(allocation_size=16384)),
}
