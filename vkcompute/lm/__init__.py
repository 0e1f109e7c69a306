"""Language models: load one, fine-tune it with LoRA, save the result and generate text."""

try:
    from ._adapters import save_adapter
    from ._data.dataset import read_examples
    from ._evaluation import evaluate
    from ._export.gguf_file import save_gguf
    from ._export.merged import save_merged
    from ._generation import generate, generate_batch
    from ._loading import load
    from ._models.lora import add_lora
    from ._training.finetune import finetune
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'vkcompute.lm needs {error.name}; run: pip install "vkcompute[lm]"', name=error.name
    ) from None

__all__ = [
    "add_lora",
    "evaluate",
    "finetune",
    "generate",
    "generate_batch",
    "load",
    "read_examples",
    "save_adapter",
    "save_gguf",
    "save_merged",
]
