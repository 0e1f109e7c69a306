"""Which of a device's types of memory suit each purpose."""

from .description import Description, MemoryFlags, MemoryType

_SHAREABLE = MemoryFlags.HOST_VISIBLE | MemoryFlags.HOST_COHERENT


def types_for_arrays(description: Description) -> list[MemoryType]:
    """Best first: the device's own memory, then the system's, and last a small heap.

    A card's arrays avoid mappable types. Metal synchronizes those whole at each barrier for the
    host, and Windows may put them in system memory. Where memory is shared they save a copy.
    """
    small = description.small_heaps

    def rank(type_: MemoryType) -> tuple[int, ...]:
        flags, mappable = type_.flags, MemoryFlags.HOST_VISIBLE in type_.flags
        return (
            type_.heap in small,
            MemoryFlags.DEVICE_LOCAL not in flags,
            _SHAREABLE not in flags and description.shares_memory,
            mappable,
            MemoryFlags.HOST_CACHED not in flags,
            MemoryFlags.HOST_COHERENT not in flags,
            -description.heap_sizes[type_.heap],
        )

    return sorted(description.memory_types, key=rank)


def types_for_host(description: Description) -> list[MemoryType]:
    """Best first. The host reads uncached memory very slowly, and the card's own is scarce."""
    return sorted(
        (type_ for type_ in description.memory_types if MemoryFlags.HOST_VISIBLE in type_.flags),
        key=lambda type_: (
            MemoryFlags.HOST_CACHED not in type_.flags,
            MemoryFlags.HOST_COHERENT not in type_.flags,
            (MemoryFlags.DEVICE_LOCAL in type_.flags) != description.shares_memory,
            -description.heap_sizes[type_.heap],
        ),
    )
