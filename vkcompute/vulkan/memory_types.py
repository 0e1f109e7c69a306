"""Which of a device's types of memory suit each purpose."""

from .description import Description, MemoryFlags, MemoryType


def types_for_arrays(description: Description) -> list[MemoryType]:
    """Best first. A card's small mappable window is for its driver, and comes last."""
    sizes = description.heap_sizes
    largest = max(
        sizes[t.heap] for t in description.memory_types if MemoryFlags.DEVICE_LOCAL in t.flags
    )
    return sorted(
        description.memory_types,
        key=lambda type_: (
            MemoryFlags.DEVICE_LOCAL in type_.flags and sizes[type_.heap] < largest,
            MemoryFlags.DEVICE_LOCAL not in type_.flags,
            -sizes[type_.heap],
            MemoryFlags.HOST_VISIBLE not in type_.flags,
            MemoryFlags.HOST_CACHED not in type_.flags,
            MemoryFlags.HOST_COHERENT not in type_.flags,
        ),
    )


def types_for_host(description: Description) -> list[MemoryType]:
    """Best first. The host reads uncached memory very slowly, and the card's own is scarce."""
    discrete = description.info.kind == "discrete"
    return sorted(
        (type_ for type_ in description.memory_types if MemoryFlags.HOST_VISIBLE in type_.flags),
        key=lambda type_: (
            MemoryFlags.HOST_CACHED not in type_.flags,
            (MemoryFlags.DEVICE_LOCAL in type_.flags) == discrete,
            -description.heap_sizes[type_.heap],
            MemoryFlags.HOST_COHERENT not in type_.flags,
        ),
    )
