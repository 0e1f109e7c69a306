"""Where torch runs beside us, and how to get its best from there."""

import torch

import vkcompute as vkc


def info_of(gpu):
    return next(info for info in vkc.devices() if f"vulkan:{info.index}" == gpu.device)


def is_software(gpu):
    return info_of(gpu).kind == "software"


def same_card(gpu):
    """torch's name for this GPU under CUDA, ROCm, XPU or MPS. None if torch does not reach it."""
    info = info_of(gpu)
    if info.kind == "software":
        return None
    if torch.backends.mps.is_available():
        return "mps"
    makers = ("AMD", "Radeon") if torch.version.hip else ("NVIDIA", "Quadro", "Tesla")
    for kind, names in (("cuda", makers), ("xpu", ("Intel",))):
        module = getattr(torch, kind)
        cards = [module.get_device_properties(i) for i in range(module.device_count())]
        uuids = [str(getattr(card, "uuid", None)).replace("-", "") for card in cards]
        by_uuid = [i for i, uuid in enumerate(uuids) if uuid == info.uuid]
        # A maker's two drivers need not agree on the UUID.
        by_name = [i for i, card in enumerate(cards) if card.name in info.name]
        only_one = [0] * (len(cards) == 1 and any(name in info.name for name in names))
        for index in by_uuid or by_name or only_one:
            module.set_device(index)
            return kind
    return None


def name_of(device):
    if device in ("cuda", "xpu"):
        return f"{device}, {getattr(torch, device).get_device_name()}"
    return f"cpu, {torch.get_num_threads()} threads" if device == "cpu" else device


def waiter(device):
    return (lambda: None) if device == "cpu" else getattr(torch, device).synchronize


def has_graphs(device):
    return device == "cuda"


def graphed(work):
    """As a CUDA graph. The first call runs eagerly, since a capture needs the state to exist."""
    graph, stream, calls, result = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0, None

    def run():
        nonlocal calls, result
        calls += 1
        if calls == 1:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                result = work()
            torch.cuda.synchronize()
            return result
        if calls == 2:
            with torch.cuda.graph(graph, stream=stream):
                result = work()
        graph.replay()
        return result

    return run
