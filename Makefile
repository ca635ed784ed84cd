# `make demo` and `make test` set up .venv on first use. VENV names another environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO ?= runs/demo
MARKS ?= not slow

.PHONY: check-gpu demo install reference site test test-gpu tutorial

demo: $(VENV)/.installed
	$(BIN)/nago auto --dataset digits --max-hours 0.04 --output $(DEMO)/auto

install: $(VENV)/.installed-extras

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadgroup -m "$(MARKS)" $(PYTEST_FLAGS)

reference: install
	$(BIN)/python docs/make_reference.py
	$(BIN)/python docs/make_benchmarks.py

site: install
	$(BIN)/mkdocs build --strict

# IMAGES names a folder with a subfolder for each class: CIFAR-10's train/ for the page as it is.
tutorial: install
	$(BIN)/python docs/make_tutorial.py "$(IMAGES)"

test-gpu: install
	$(BIN)/pytest -m "gpu or triton" --require gpu

check-gpu: install
	$(BIN)/python experiments/on_gpu.py $(GPU_FLAGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --editable ".[onnx]"
	touch $@

$(VENV)/.installed-extras: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --editable ".[audio,dev,dask,hpbandster,onnx,pretrained,tensorboard]"
	touch $@ $(VENV)/.installed
