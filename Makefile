# Every target first sets up what it needs: see scripts/setup.sh.
PY := .venv/bin/python
# Packages are installed uncompiled, which is quicker. Python compiles what gets imported, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-drivers lint shaders bench

demo:
	@scripts/setup.sh demo
	@$(PY) examples/digits.py

test:
	@scripts/setup.sh dev
	$(PY) -m pytest -q -n auto --maxprocesses 4

test-drivers:
	@scripts/setup.sh dev
	$(PY) scripts/drivers.py -q -n auto --maxprocesses 4 $(ARGS)

lint:
	@scripts/setup.sh dev
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy
	$(PY) build_shaders.py --check

shaders:
	@scripts/setup.sh dev
	$(PY) build_shaders.py

bench:
	@scripts/setup.sh bench
	$(PY) benchmarks/$(or $(NAME),compare).py $(ARGS)
