"""A fine-tuning run: its settings, its plan, its steps and its folder."""
