"""Descriptions of other devices, laid over the real one."""

from dataclasses import replace

from vkcompute.vulkan.description import Limits, MemoryFlags, MemoryType

LOCAL, VISIBLE, COHERENT, CACHED = MemoryFlags
MIB = 2**20


def memory(description, kind, heaps, *types):
    """Each type is (flags, heap). All are served by the real device's best host memory."""
    real = next(t for t in description.memory_types if VISIBLE | COHERENT | CACHED in t.flags)
    return dict(
        info=replace(description.info, kind=kind),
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


def software(description):
    return dict(info=replace(description.info, kind="software"))


SHAPES = {
    "real": lambda d: {},
    "discrete": discrete,
    "resizable bar": lambda d: memory(
        d,
        "discrete",
        [1024 * MIB] * 2,
        (LOCAL | VISIBLE | COHERENT, 0),
        (VISIBLE | COHERENT | CACHED, 1),
    ),
    "non-coherent": lambda d: memory(d, "integrated", [1024 * MIB], (LOCAL | VISIBLE | CACHED, 0)),
    # The least that the specification allows, but for the 30 buffers of Roadmap 2022.
    "least limits": lambda d: discrete(d) | dict(limits=Limits(storage_buffers=30)),
    "no extensions": lambda d: dict(extensions=frozenset(), capabilities=frozenset({0, 1})),
    "4 workgroups": lambda d: dict(limits=dict(workgroup_count=(4, 1, 1))),
    "tiny ranges": lambda d: dict(limits=dict(storage_range=4096, allocation_size=16384)),
    "tiny and discrete": lambda d: discrete(d) | dict(limits=dict(allocation_size=16384)),
}
