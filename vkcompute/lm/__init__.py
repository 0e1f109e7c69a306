"""Language models: load one, fine-tune it with LoRA, save the result and generate text."""

try:
    from ._adapters import save_adapter
    from ._generation import generate
    from ._loading import load
    from ._lora import add_lora
    from ._merging import save_merged
except ModuleNotFoundError as error:
    if error.name not in ("huggingface_hub", "jinja2", "transformers"):
        raise
    raise ModuleNotFoundError(
        f'vkcompute.lm needs {error.name}; run: pip install "vkcompute[lm]"', name=error.name
    ) from None

__all__ = ["add_lora", "generate", "load", "save_adapter", "save_merged"]
