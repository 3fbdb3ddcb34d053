NEWEST_PYTHON ?= $(shell cat .python-version)
PYTHON ?= $(shell command -v python$(NEWEST_PYTHON) || echo python3)
BIN := .venv/bin
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))

EDITABLE := $(addprefix -e ,$(PLUGINS))
PYTEST := pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: quickstart test test-cluster test-floors test-newest gpu-kit lint docs graphs

quickstart: .venv/installed
	$(BIN)/edgekit train quickstart

# The bytecode saves each subprocess a compilation where PYTHONDONTWRITEBYTECODE is set.
test: lint
	$(BIN)/python -m compileall -q edgekit
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

# A private SLURM (as root, with Debian's slurm-wlm), torchrun, a notebook, and real installs.
test-cluster: .venv/installed-dev
	$(BIN)/pytest -m cluster

# The oldest release of every dependency that pyproject.toml allows.
test-floors: $(BIN)/uv
	$(BIN)/uv venv --clear --seed --python 3.12 .venv-floors
	$(BIN)/uv pip install --python .venv-floors --resolution lowest-direct -e '.[dev]' $(EDITABLE)
	OMP_NUM_THREADS=1 .venv-floors/bin/$(PYTEST)

test-newest: $(BIN)/uv
	$(BIN)/uv venv --clear --seed --python $(NEWEST_PYTHON) .venv-newest
	$(BIN)/uv pip install --python .venv-newest --upgrade -e '.[dev]' $(EDITABLE)
	OMP_NUM_THREADS=1 .venv-newest/bin/$(PYTEST)

# The packages that tests/benchmarks/gpu.py needs in addition to a typical PyTorch image, for a
# machine with no network. setuptools writes into the source tree, so a temporary copy is built.
GPU_PYTHON ?= 3.12
gpu-kit: | $(BIN)/python
	rm -rf .gpu-kit
	$(BIN)/pip install --quiet --no-compile --target .gpu-kit --python-version $(GPU_PYTHON) \
		--only-binary :all: cloudpickle defusedxml 'filelock>=4.7' platformdirs pydantic pytest \
		ruamel.yaml simsimd stringzilla typer zlib-ng
	source=$$(mktemp -d) && trap 'rm -rf "$$source"' EXIT && \
	tar -c --exclude=build --exclude='*.egg-info' --exclude=__pycache__ \
		pyproject.toml README.md edgekit recipes plugins | tar -x -C "$$source" && \
	$(BIN)/pip install --quiet --no-compile --target .gpu-kit --no-deps albucore==0.0.24 \
		albumentations==2.0.8 onnx-ir onnxscript "$$source" $(PLUGINS:%="$$source"/%)
	rm -rf .gpu-kit/edgekit  # Only its entry points are needed; the code comes from the checkout.

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy edgekit tools $(patsubst %/__init__.py,%,$(wildcard plugins/*/*/__init__.py))
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

graphs: .venv/installed-dev
	$(BIN)/python tools/write_graphs.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/installed-dev: pyproject.toml $(PLUGINS:=/pyproject.toml) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[dev]' $(EDITABLE)
	touch $@
