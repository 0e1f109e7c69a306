"""What a fine-tuning run is asked to do, on what, and how it goes about that."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
    precision: str  # "float32", or else the type for autocast
    is_gpu: bool
    dry_run: Callable[[], Any]  # gives a new `DryRun`, which stands for the device
    ranks: int = 1  # the processes that share each batch


class Plan(NamedTuple):
    """How a step is cut up, and what it does to save memory.

    It changes the result only by rounding, and by dropout's choices.
    """

    micro_batch_tokens: int
    gradient_checkpointing: bool
    embedding_on_host: bool = False
    packed_scales: bool = False
    int8_state: bool = False
    blocks_per_checkpoint: int = 1

    def savings(self) -> list[str]:
        """In words, those that go beyond checkpointing."""
        words = {
            "keeps the frozen embedding on the host": self.embedding_on_host,
            "packs nf4's scales": self.packed_scales,
            "uses 8-bit optimizer state": self.int8_state,
            "recomputes two blocks at a time": self.blocks_per_checkpoint > 1,
        }
        return [text for text, is_on in words.items() if is_on]
