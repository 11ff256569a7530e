# Each target but test-latest first creates .conda/, if it is missing. To use an environment of your own instead:
#   make test PYTHON=python

ENVIRONMENT := $(CURDIR)/.conda
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
SPECIFICATION := environment$(if $(filter-out 0,$(HAS_GPU)),-cuda).yml

IN_ENVIRONMENT := demo test lint bench accuracy gpu-check weights environment

ifndef PYTHON
PYTHON := python
READY := .conda/.ready
$(IN_ENVIRONMENT): export PATH := $(ENVIRONMENT)/bin:$(PATH)
$(IN_ENVIRONMENT): export CONDA_PREFIX := $(ENVIRONMENT)
# conda's GDAL and PROJ need these variables, and PyPI's wheels fail with another installation's values.
unexport GDAL_DATA PROJ_DATA
DATA_PATHS = $(shell test -d .conda/share/gdal && \
	echo 'GDAL_DATA="$(ENVIRONMENT)/share/gdal" PROJ_DATA="$(ENVIRONMENT)/share/proj"')
endif
# Through env, because make would look a bare command up on its own, unchanged PATH.
RUN = env $(DATA_PATHS) $(PYTHON)
PYTEST := -m pytest -n auto --maxprocesses 8 --dist loadfile

.PHONY: $(IN_ENVIRONMENT) test-latest

demo: $(READY)
	$(RUN) -m d2q demo

test: $(READY)
	OMP_NUM_THREADS=1 $(RUN) $(PYTEST)

# In .venv/, as a plain `pip install` leaves it: the newest libraries, and no Detectron2, so no training.
test-latest: .venv/.ready
	OMP_NUM_THREADS=1 .venv/bin/python $(PYTEST) $(addprefix tests/,change data evaluation geometry inference keypoints modeling)

lint: $(READY)
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(RUN) tools/check_layers.py
	$${CXX:-c++} -std=c++20 -fsyntax-only -DUSE_CUDA d2q/ops/csrc/binding.cpp \
		-isystem "$$($(RUN) -c 'from torch.utils.cpp_extension import include_paths; print(include_paths()[0])')"
	@if command -v nvcc >/dev/null; then \
		for file in d2q/ops/csrc/*.cu; do \
			echo nvcc $$file; nvcc -std=c++17 -Werror all-warnings -c $$file -o /dev/null || exit 1; \
		done; \
	else echo "No nvcc, so the .cu files were not compiled."; fi

bench: $(READY)
	$(RUN) -m benchmarks $(ONLY)

accuracy: $(READY)
	$(RUN) -m benchmarks.accuracy $(OPTIONS)

gpu-check: $(READY)
	$(RUN) -m benchmarks.gpu_check --device $(or $(DEVICE),cuda)

# Trains the pretrained weights anew, which takes hours. projects/Pretraining/README.md describes IMAGES.
weights: $(READY)
	env $(DATA_PATHS) PYTHON="$(PYTHON)" projects/Pretraining/train_weights.sh \
		"$(or $(IMAGES),$(error give the real images' directory: make weights IMAGES=DIRECTORY))" output/weights d2q/weights

environment: $(READY)

.venv/.ready:
	python$$(cat .python-version) -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile --editable ".[dev,onnx]"
	touch $@

.conda/.ready:
ifeq ($(CONDA),)
	@echo "This needs micromamba, mamba or conda. Get one from https://conda-forge.org/download/," >&2
	@echo "or use an environment that has Detectron2: make $(MAKECMDGOALS) PYTHON=python" >&2
	@exit 1
endif
	test -x .conda/bin/python || "$(CONDA)" env create --yes --prefix "$(ENVIRONMENT)" --file $(SPECIFICATION)
ifeq ($(SPECIFICATION),environment-cuda.yml)
	$(RUN) -m pip install --no-compile --editable ".[cuda,dev,onnx]"
	$(RUN) tools/install_detectron2.py "$(CONDA)"
else
	$(RUN) -m pip install --quiet --no-deps --no-build-isolation --editable .
endif
	touch $@
