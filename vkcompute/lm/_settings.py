"""What a fine-tuning run is asked to do, on what, and how it goes about that."""

from typing import NamedTuple

from .. import Compute


class Settings(NamedTuple):
    """They decide the result, so a run resumes only with the same. None stands for a default."""

    steps: int | None = None
    epochs: float = 3
    batch_size: int = 8
    learning_rate: float | None = None
    max_length: int | None = None
    seed: int = 0
    full: bool = False
    minimize: bool = False  # with `full`: each gradient is applied as soon as it is complete
    quantize: str | None = None
    rank: int = 16
    alpha: float = 32
    targets: str = "all-linear"  # or names with commas between them
    dropout: float = 0.0

    @property
    def target_names(self) -> str | list[str]:
        names = [name.strip() for name in self.targets.split(",")]
        return self.targets if names == ["all-linear"] else names

    def share_size(self, ranks: int) -> int:
        """The most examples that one of so many ranks has in a step."""
        return -(-self.batch_size // ranks)


class Machine(NamedTuple):
    compute: Compute
    memory: int  # the bytes that the run may take
    float16: bool  # whether products run under autocast
    is_gpu: bool
    largest_fused_head: int = 0  # for larger heads, attention stores some scores
    ranks: int = 1  # the processes that share each batch


class Plan(NamedTuple):
    """How a step is cut up. It changes the result only by rounding, and by dropout's choices."""

    micro_batch_tokens: int
    gradient_checkpointing: bool
