# Every target but `gpu` sets up the pinned venv that it needs. ARGS reaches the program, as in
# `make demo ARGS="--data ml-latest-small"` or `make test ARGS=tests/kernels`.
PYTHON ?= python3
VENV := .venv-make
BIN := $(VENV)/bin
# Python compiles the modules that are used, which is quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt

.PHONY: demo test test-all lint bench gpu

demo: $(VENV)/.demo
	$(BIN)/python examples/movielens.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not exhaustive" $(ARGS)

test-all: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu:
	bash benchmarks/gpu.sh $(ARGS)

$(VENV)/.demo: constraints.txt pyproject.toml Makefile
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv --clear $(VENV)
	$(INSTALL) --editable '.[examples]'
	touch $@

# The libraries whose models are tested come without their dependencies: TorchRec's include CUDA FBGEMM.
$(VENV)/.dev: $(VENV)/.demo
	$(INSTALL) --editable '.[dev,examples,triton,fbgemm]'
	$(INSTALL) --no-deps deepctr-torch recbole torch-geometric torch-rechub torchfm 'torchrec; sys_platform == "linux"'
	touch $@
