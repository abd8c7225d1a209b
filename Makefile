# Each target does its own set-up, in a virtual environment that it makes with $(PYTHON).
# $(CONSTRAINTS) may name a file of versions for pip to keep to.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet
PINNED := $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS) --build-constraint $(CONSTRAINTS))
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
NPM_PACKAGES := $(if $(shell command -v npm),tests/js/node_modules/.installed)
KERNEL := $(shell find src/mlpfit/kernel/native -type f)
CPP := $(shell find src tests/kernel -name '*.cc' -o -name '*.h')
# Without a card, `make gpu` rehearses on the CPU. $(GPU_PYTHON) may name a Python that is set up.
CARD ?= $(shell nvidia-smi --list-gpus 2>/dev/null | grep --count '^GPU')
GPU_GROUP = $(if $(filter-out 0,$(CARD)),gpu,rehearsal)
# For `make gpu-wheels`: what a machine with JAX, Flax, optax and PyTorch lacks, and what it runs.
WHEELS ?= cyclopts lazy-loader msgspec orjson threadpoolctl
WHEELS_PYTHON ?= 3.12
WHEELS_PLATFORMS ?= manylinux_2_28_x86_64 manylinux_2_17_x86_64 manylinux2014_x86_64
# Another Python makes their environments anew.
APART := .for-$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')

.PHONY: demo test test-slow test-native test-libraries test-site examples lint \
	docs serve-docs reference outputs notebooks bench gpu gpu-wheels gpu-compile
.PRECIOUS: $(VENV)/.group-% .venv-%/$(APART)

demo: $(VENV)/.demo
	$(BIN)/python docs/examples/digits.py build/demo
	$(BIN)/mlpfit fit build/demo/train.csv --target digit --out build/demo/table.json --seed 0
	$(BIN)/mlpfit evaluate build/demo/table.json build/demo/test.csv

test: $(VENV)/.group-test $(NPM_PACKAGES)
	@$(BIN)/python -m compileall -q src  # Or each subprocess may do it again.
	$(PYTEST) --ignore tests/test_examples.py -m "not slow" $(ARGS)

test-slow: $(VENV)/.group-test $(NPM_PACKAGES)
	$(PYTEST) -m slow $(ARGS)

test-native: $(VENV)/.group-test
	$(BIN)/python -m pytest tests/kernel/native_builds.py tests/kernel/installs.py $(ARGS)

test-libraries: $(VENV)/.group-libraries $(NPM_PACKAGES)
	$(PYTEST) tests/formats/libraries/with_*.py $(ARGS)

test-site: docs
	$(BIN)/python -m pytest tests/manual/built_site.py $(ARGS)

examples: $(VENV)/.group-test
	$(PYTEST) tests/test_examples.py $(ARGS)

lint: $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

bench: $(VENV)/.group-bench $(NPM_PACKAGES)
	cd tests && $(BIN)/python -m benchmarks $(ROWS) $(ARGS)

gpu: $(if $(GPU_PYTHON),,.venv-$(GPU_GROUP)/$(APART))
	$(or $(GPU_PYTHON),.venv-$(GPU_GROUP)/bin/python) tests/accelerators/on_card.py \
		$(if $(filter rehearsal,$(GPU_GROUP)),--rehearse) $(ARGS)

gpu-wheels: $(VENV)/.made
	rm -rf build/wheels
	$(BIN)/python -m pip download --quiet --dest build/wheels --only-binary :all: \
		--python-version $(WHEELS_PYTHON) $(WHEELS_PLATFORMS:%=--platform %) $(WHEELS)

gpu-compile: .venv-gpu-compile/$(APART)
	PYTHONPATH=tests .venv-gpu-compile/bin/python -m accelerators.counts $(ARGS)

docs: $(VENV)/.group-docs
	$(BIN)/python docs/site/build.py
	@echo "The site is in build/site. To search it, run make serve-docs."

serve-docs: docs
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site 8000

reference: $(VENV)/.group-docs
	$(BIN)/python docs/site/reference.py

outputs: $(VENV)/.group-libraries $(NPM_PACKAGES)
	$(BIN)/python docs/samples/make.py docs/samples
	$(BIN)/python tests/benchmarks/chart.py
	cd tests && $(BIN)/python -m manual.refresh $(PAGES)

notebooks: $(VENV)/.group-test
	$(BIN)/python tests/run_notebooks.py

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade "pip>=25.3"
	@touch $@

$(VENV)/.demo: pyproject.toml $(KERNEL) $(VENV)/.made
	$(PIP) --editable ".[all]"
	@touch $@

$(VENV)/.group-%: pyproject.toml $(KERNEL) $(VENV)/.made
	$(PIP) $(PINNED) --editable ".[all]" --group $*
	@touch $@

# These groups are large, so each has an environment of its own. None needs the CPU's kernel.
.venv-%/$(APART): pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade "pip>=25.3"
	$(@D)/bin/python -m pip install --quiet --no-compile --editable . \
		--config-settings wheel.cmake=false --group $*
	@touch $@

# brain.js needs gpu.js, whose install script would compile OpenGL bindings that the tests never use.
tests/js/node_modules/.installed: tests/js/package.json
	cd tests/js && npm install --ignore-scripts --no-package-lock --no-audit --no-fund
	@touch $@
