"""The public interface as data. Run this to print it, as the fixture for a release."""

import inspect
import json
from importlib import import_module

from vkcompute.optim._settings import Options

MODULES = ["", ".optim", ".optim.schedules", ".learning", ".ops", ".nn", ".lm", ".torch", ".thinc"]


def _is_ours(owner):
    return owner.__module__.startswith("vkcompute")


def public_objects():
    """By their full names, with the methods and properties that our classes define or inherit."""
    for module in (import_module(f"vkcompute{name}") for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path, value
            if inspect.isclass(value):
                # What a public base has is listed with that.
                exported = [getattr(module, other) for other in module.__all__]
                bases = [b for b in value.__mro__[1:] if b in exported]
                owners = [c for c in value.__mro__ if not any(c in b.__mro__ for b in bases)]
                members = {key for c in filter(_is_ours, owners) for key in vars(c)}
                for key in sorted(key for key in members if not key.startswith("_")):
                    yield f"{path}.{key}", getattr(value, key)


def arguments(value):
    """Those that may be given by position, and those that only take a keyword."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return [], []
    positional, keywords = [], []
    for p in inspect.signature(value).parameters.values():
        spelt = str(p.replace(annotation=p.empty))
        if spelt == "**options" and "Options" in str(p.annotation):
            keywords += [f"{name}=" for name in Options.__annotations__]
        else:
            (keywords if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else positional).append(spelt)
    return positional, keywords


if __name__ == "__main__":
    for path, value in public_objects():
        print(json.dumps([path, *arguments(value)]))
