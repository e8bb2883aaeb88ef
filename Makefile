# Both targets set up their own virtual environment. Options go in ARGS:
#   make run ARGS="inception --dtype float16"      make test ARGS="-k store"

PYTHON ?= python3
VENV ?= .venv
PIP := $(VENV)/bin/python -m pip install --quiet

# Without an NVIDIA GPU: the release that the CPU tests are run against. Where a CPU build of it is
# on offer, that spares gigabytes of CUDA libraries.
CPU_TORCH := torch==2.13.0

.PHONY: run test sanitize lint clean

run: $(VENV)/.installed
	$(VENV)/bin/convtune tune $(ARGS)

# Without bytecode on disk, each of the tests' many subprocesses would compile convtune anew.
test: $(VENV)/.installed-dev
	PYTHONDONTWRITEBYTECODE= $(VENV)/bin/python -m pytest \
		--numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

# Needs a GPU and the CUDA toolkit. Without PyTorch's allocator, each tensor has its own bounds.
sanitize: $(VENV)/.installed-dev
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=convtune_ $(VENV)/bin/python -m pytest -m gpu -k sample \
			tests/backends/kernels || exit; \
	done

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

clean:
	rm -rf .venv build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "convtune needs Python 3.11 or later: try make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	nvidia-smi --list-gpus >/dev/null 2>&1 || $(PIP) '$(CPU_TORCH)' \
		|| echo "$(CPU_TORCH) cannot be had here, so another release will be used" >&2
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.created
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(VENV)/.created
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.installed
