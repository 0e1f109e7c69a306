"""An optimizer as data: configs, state dicts and checkpoint files."""
