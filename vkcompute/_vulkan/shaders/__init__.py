"""Shader code before it meets a device: the shipped SPIR-V, the compiler and reflection."""

from functools import cache
from pathlib import Path

from .reflection import Shader, reflect

SHIPPED_DIRECTORY = Path(__file__).parent / "spirv"
# Each of these also ships as NAME-wide, compiled with WIDE: see shaders/include/wide.glsl.
WIDE_SHADERS = (
    "adafactor",
    "adafactor-factors",
    "adam-update",
    "lamb",
    "norm-partial",
    "matmul-software-addresses",
)
# These ship only as NAME-VARIANT, each compiled with its macros: see include/cooperative.glsl.
COOPERATIVE_SHADERS = "attention-cooperative", "matmul-cooperative"
COOPERATIVE_VARIANTS = {"float16": (), "bfloat16": ("OF_BFLOAT16=1",), "dot": ("DOT_PRODUCTS=1",)}


@cache
def shipped(name: str) -> Shader:
    return reflect((SHIPPED_DIRECTORY / f"{name}.spv").read_bytes(), name)


@cache
def compiled_with_includes(name: str, source: str) -> Shader:
    """A user's rule, compiled with the same includes as the shipped ones."""
    from .compiler import Source, compile_cached

    # A wheel has them inside the package, and a clone beside it.
    includes = Path(__file__).parent / "include"
    if not includes.is_dir():
        includes = Path(__file__).parents[3] / "shaders" / "include"
    preamble = source.partition("void rule(")[0].count("\n") + 1
    return reflect(compile_cached(Source(source.encode(), includes / name, name, preamble)), name)
