# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --dist worksteal
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-real lint servers docs benchmark wheel-check

demo: .venv/installed
	$(BIN)/evalkit demo

test: .venv/installed-dev
	$(PYTEST) -m "not real" --numprocesses 4

# With real models: the notebooks, and Ollama and llama-server if `make servers` has installed them.
test-real: .venv/installed-dev
	$(PYTEST) -m real --numprocesses 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python docs/generate.py

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks

wheel-check: .venv/installed-dev
	bash .ci/check-wheel

# Real servers for the tests, from conda-forge. Each has its own prefix, as their libggml clash.
servers: .servers/ollama/bin/ollama .servers/llama.cpp/bin/llama-server

.servers/ollama/bin/ollama:
	micromamba create --quiet --yes --prefix ./.servers/ollama -c conda-forge 'ollama=0.24.0=cpu*'

.servers/llama.cpp/bin/llama-server:
	micromamba create --quiet --yes --prefix ./.servers/llama.cpp -c conda-forge 'llama.cpp=9222=cpu*'

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev,ray]'
	touch $@ .venv/installed
