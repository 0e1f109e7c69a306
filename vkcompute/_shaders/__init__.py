"""Shader code before it meets a device: the shipped SPIR-V, the compiler and reflection."""

from functools import cache
from pathlib import Path

from .reflection import Shader, reflect

SHIPPED_DIRECTORY = Path(__file__).parent / "spirv"


@cache
def shipped(name: str) -> Shader:
    return reflect((SHIPPED_DIRECTORY / f"{name}.spv").read_bytes(), name)
