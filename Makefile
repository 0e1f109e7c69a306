# Every target first sets up what it needs, then runs the Python in .venv: see scripts/bootstrap.py.
PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)
WITH := $(PYTHON) scripts/bootstrap.py
PYTEST := -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo finetune-demo test test-slow test-drivers hardware lint shaders bench

demo:
	@$(WITH) demo examples/digits.py

finetune-demo:
	@$(WITH) lm examples/bookings.py $(ARGS)

test:
	$(WITH) dev -m pytest $(PYTEST) -m "not slow"

test-slow:
	$(WITH) dev -m pytest $(PYTEST) -m slow

test-drivers:
	$(WITH) dev scripts/drivers.py $(PYTEST) $(ARGS)

hardware:
	$(WITH) dev benchmarks/hardware.py $(ARGS)

lint:
	$(WITH) dev -m ruff check
	$(WITH) dev -m ruff format --check
	$(WITH) dev -m mypy
	$(WITH) dev build_shaders.py --check

shaders:
	$(WITH) dev build_shaders.py

bench:
	$(WITH) bench benchmarks/$(or $(NAME),compare).py $(ARGS)
