"""One dispatch of a user's own shader."""

import struct
from collections.abc import Hashable, Sequence
from typing import Any

from .._base.errors import Error
from .._base.tensor import Shape
from .._vulkan.commands import Command, Dispatch
from .._vulkan.pipelines import Pipeline
from .._vulkan.watchdog import cost_of_user_kernel
from .op import Operand, SingleUse
from .plan import Plan, Region


class UserKernel(SingleUse):
    """Its outputs are the buffers that the shader writes, and its inputs the others."""

    def __init__(self, pipeline: Pipeline, groups: Shape, push: bytes, workload: Hashable) -> None:
        """Calls of one size and with an equal `workload` are expected to take equally long."""
        self.pipeline, self.groups, self.push, self.workload = pipeline, groups, push, workload
        self.data = pipeline, groups, push, workload

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        """Each buffer is bound at its own length, so that GLSL's length() is right."""
        pipeline, shader, regions = self.pipeline, self.pipeline.shader, []
        written, read = iter(outputs), iter(inputs)
        for buffer in shader.buffers + shader.references:
            slot, layout = next(written if buffer.written else read)
            # Whole elements of the buffer's type, which may be words that hold narrower ones.
            unit = 4 if buffer.scalar is None else min(4, int(buffer.scalar[1:]))
            regions.append(
                Region(slot, 0, 0, -(-layout.size * layout.type.itemsize // unit) * unit)
            )

        def emit(operands: Sequence[Any]) -> Sequence[Command]:
            spans, push = [region.of(operands) for region in regions], bytearray(self.push)
            for reference, span in zip(
                shader.references, spans[len(shader.buffers) :], strict=True
            ):
                struct.pack_into(
                    "=Q", push, reference.binding, span.block.device_address + span.offset
                )
            traffic = sum([span.size * span.block.seconds_per_byte for span in spans])
            cost = cost_of_user_kernel(shader, self.workload, self.groups, traffic)
            return [Dispatch(pipeline, spans, self.groups, bytes(push), cost)]

        plan.emitters.append(emit)

    def on_cpu(self, outputs: object, inputs: object) -> None:
        raise Error("a GLSL kernel needs a Vulkan device")
