"""The import of an optional framework."""

from importlib import import_module


def require(extra: str, *modules: str) -> None:
    for name in modules:
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
            raise ModuleNotFoundError(
                f'vkcompute.{extra} needs {name}; run: pip install "vkcompute[{extra}]"',
                name=name,
            ) from None
