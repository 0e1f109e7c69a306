"""The matrix units of cards that are not here, emulated in plain GLSL."""

from dataclasses import replace
from functools import cache

from helpers import ROOT
from shapes import discrete

from vkcompute._base.device_info import MatrixShape
from vkcompute._vulkan import features
from vkcompute._vulkan.shaders import COOPERATIVE_SHADERS, COOPERATIVE_VARIANTS, shipped
from vkcompute._vulkan.shaders.compiler import Source, compile_glsl
from vkcompute._vulkan.shaders.reflection import reflect

# Each has its VkDriverId, its subgroup size, and its matrices or else Valve's dot product.
CARDS = {
    "amd": (1, 64, (16, 16, 16)),
    "nvidia": (4, 32, (16, 16, 16)),
    "intel": (6, 32, (8, 16, 16)),
    "rdna2": (3, 64, None),
}


def described(description, card):
    """The fields that make a description this card's."""
    driver_id, lanes, shape = CARDS[card]
    fields, dtypes = discrete(description), ("float16", "bfloat16") if shape else ()
    offered = [x for x in fields["info"].features if x != features.COOPERATIVE_MATRIX]
    info = replace(
        fields["info"],
        uuid=card,  # so that its verdicts are its own
        subgroup_size=lanes,
        matrix_shapes=tuple(MatrixShape(*shape, dtype, "float32") for dtype in dtypes),
        features=tuple(offered),
    )
    return fields | dict(info=info, driver_id=driver_id)


@cache
def shipped_or_emulated(name):
    source, _, variant = name.rpartition("-")
    if source not in COOPERATIVE_SHADERS:
        return shipped(name)
    defines = *COOPERATIVE_VARIANTS[variant], "EMULATED=1"
    defines += () if variant == "dot" else COOPERATIVE_VARIANTS["dot"]
    return reflect(compile_glsl(Source.from_file(ROOT / f"shaders/{source}.comp", defines)), name)
