PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMFYUI_PYTHON ?= python3.12
LOWER_BOUNDS_VENV ?= build/lower-bounds
LOWER_BOUNDS_TESTS ?= tests/comfyui tests/ops tests/utils/test_devices.py tests/interpolators/test_threads.py \
	tests/diffusion/test_parity.py tests/flow/baselines/test_parity.py::test_baseline_matches_recorded_frames \
	tests/diffusion/test_video_models.py::test_frames_and_conditioning_equal_stock_pipeline

.PHONY: demo install-dev test test-all test-lower-bounds lint tiny gpu-report

demo: $(VENV)/.installed
	$(BIN)/framer interpolate examples/start.jpg examples/end.jpg --drags examples/drags.json \
		--model flow --frames 36 --fps 24 --draw-tracks -o outputs/demo.mp4

install-dev: $(VENV)/.installed-dev node_modules/.installed

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.installed-dev
	$(PYTEST)

# Tests the oldest environment that the ComfyUI nodes support. tests/test_requirements.py checks that uv did not have to
# raise a bound.
test-lower-bounds: $(LOWER_BOUNDS_VENV)/.installed-lower-bounds
	FRAMER_LOWER_BOUNDS=1 $(LOWER_BOUNDS_VENV)/bin/pytest tests/test_requirements.py $(LOWER_BOUNDS_TESTS)

lint: $(VENV)/.installed-dev node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	node_modules/.bin/biome ci --error-on-warnings

gpu-report: $(VENV)/.installed-dev
	$(BIN)/python scripts/gpu_report.py reports/gpu.md

TRAIN := $(BIN)/accelerate launch --config_file configs/accelerate/one_gpu.yaml scripts/train.py

tiny: $(VENV)/.installed-dev
	$(TRAIN) configs/tiny/autoencoder.yaml
	$(TRAIN) configs/tiny/decoder.yaml
	$(TRAIN) configs/tiny/stage1.yaml base=outputs/tiny/decoder/model
	$(TRAIN) configs/tiny/stage2.yaml
	$(TRAIN) configs/tiny/distill.yaml init=outputs/tiny/stage2/model
	cp -R outputs/tiny/distill/model/. outputs/tiny/stage2/model/turbo

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@ $(VENV)/.installed

$(LOWER_BOUNDS_VENV)/.installed-lower-bounds: requirements.txt
	$(COMFYUI_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install uv pytest
	$(@D)/bin/uv pip install --python $(@D) --upgrade --resolution lowest-direct --only-binary :all: \
		--no-binary antlr4-python3-runtime --requirements requirements.txt "torch>=2.11"
	touch $@

node_modules/.installed: package.json
	npm install --no-package-lock --no-audit --no-fund
	touch $@
