PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
PICTURES ?= 5000
RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
WITH_CUDA := PYTHONPATH=$(VENV)/cuda JAX_PLATFORMS=cpu

.PHONY: demo shapes test test-slow test-exhaustive test-h100 test-tools h100 lint

demo: $(VENV)/installed
	$(RUN) launch.py ground examples/astronaut.jpg --caption --draw out/demo.png \
		"A woman with short hair and an orange suit sits between a flag and a model rocket"
	$(RUN) launch.py ground examples/astronaut.jpg --explain out/why.html \
		"the helmet next to the woman"
	@echo "The caption's picture is out/demo.png. Open out/why.html to see the second answer's steps."

shapes: $(VENV)/installed
	$(RUN) -m data_prep shapes --count $(PICTURES) --out out/shapes/shapes.jsonl
	$(RUN) launch.py prepare out/shapes/shapes.jsonl --config dga_shapes --out out/shapes/data
	$(RUN) launch.py train --config dga_shapes --data out/shapes/data --workdir out/shapes/run
	$(RUN) launch.py evaluate --model out/shapes/run --data out/shapes/data --split test

test: $(VENV)/installed
	$(PYTEST)

test-slow: $(VENV)/installed
	$(PYTEST) -m 'slow and not exhaustive and not real_weights'

test-exhaustive: $(VENV)/installed
	$(RUN) -m pytest --numprocesses 2 -m exhaustive

test-h100: $(VENV)/cuda/installed
	$(WITH_CUDA) $(RUN) -m pytest tests/runtime/test_h100.py

# The labelling tools' own importers need other versions of some libraries, and several GB.
test-tools:
	$(PYTHON) -m venv $(VENV)/tools
	$(VENV)/tools/bin/python -m pip install --quiet --editable '.[test,tools]'
	$(VENV)/tools/bin/python -m pytest tests/inference/labelling/test_tools.py

h100: $(VENV)/cuda/installed
	$(WITH_CUDA) $(RUN) -m benchmarks h100 $(FLAGS)

lint: $(VENV)/bin/ruff
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/bin/ruff: $(VENV)/installed
	$(RUN) -m pip install --quiet --editable '.[lint]'
	touch $@

# XLA's compiler for NVIDIA cards. It is kept apart, or every command would look for a card.
$(VENV)/cuda/installed: $(VENV)/installed
	jax=$$($(RUN) -c 'import jaxlib.version as v; print(v.__version__)') && \
	$(RUN) -m pip install --quiet --no-deps --upgrade --target $(VENV)/cuda \
		jax-cuda12-pjrt==$$jax jax-cuda12-plugin==$$jax nvidia-cuda-nvcc-cu12
	touch $@

$(VENV)/installed: pyproject.toml requirements.txt .python-version
	@$(PYTHON) --version >/dev/null 2>&1 || { \
		echo "error: $(PYTHON) was not found. Install Python $(PYTHON_VERSION), for example with" \
			"'uv python install $(PYTHON_VERSION)', or pass its path as 'make PYTHON=...'" >&2; \
		exit 1; }
	@[ ! -e $(RUN) ] || [ "$$($(RUN) --version)" = "$$($(PYTHON) --version)" ] || { \
		echo "error: $(VENV) has $$($(RUN) --version), not $$($(PYTHON) --version). Delete it" >&2; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --requirement requirements.txt --editable .
	touch $@
