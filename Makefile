PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
STANDARD_LIBRARY = $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')

.PHONY: demo test test-slow test-usage test-buckets parity lint bench

demo: $(VENV)/has-base
	$(BIN)/quillax train runs/demo --preset small --data "$(STANDARD_LIBRARY)/*.py"
	$(BIN)/quillax generate runs/demo --prompt 'def ' --temperature 0.7

test: $(VENV)/has-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m 'not slow' $(TESTS)

test-slow: $(VENV)/has-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow $(TESTS)

# The examples, the manual and clean installs. It needs a package index.
test-usage: $(VENV)/has-dev
	QUILLAX_TEST_DEVICES=1 $(BIN)/pytest -q -n 2 --dist loadfile tests/usage

# Needs SeaweedFS's `weed` on PATH.
test-buckets: $(VENV)/has-dev $(VENV)/has-s3
	$(BIN)/pytest -q tests/buckets

# Needs llama.cpp's programs and `chromium` on PATH, and downloads three small models.
parity: $(VENV)/has-dev $(VENV)/has-parity $(VENV)/transformers-4
	TRANSFORMERS_4=$(abspath $(VENV)/transformers-4) $(BIN)/pytest -q -n 2 --dist loadfile tests/parity

# TEXT is any UTF-8 file of a megabyte or so.
bench: $(VENV)/has-dev $(VENV)/has-parity
	$(BIN)/python benchmarks/race.py "$(or $(TEXT),$(STANDARD_LIBRARY)/pydoc_data/topics.py)"
	$(BIN)/python benchmarks/throughput.py --shape 6x384
	$(BIN)/python benchmarks/throughput.py --shape gpt2-124m
	$(BIN)/python benchmarks/wide.py
	$(BIN)/python benchmarks/entry_points.py

lint: $(VENV)/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/transformers-4: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ 'transformers<5'

$(VENV)/has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
