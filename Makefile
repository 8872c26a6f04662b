PYTHON ?= python3
# axolotl needs Python 3.12 or later.
AXOLOTL_PYTHON ?= python3.12
VENV ?= .venv
# The release that the checks run with. The package itself takes any from 2.11.
TORCH ?= torch==2.13.0
ARGS ?= train --arch auto

BIN := $(VENV)/bin
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: run test test-fast test-gpu test-frameworks sweep lint wheel

run: $(VENV)/.runtime
	$(BIN)/fp8 $(ARGS)

# glibc keeps freed memory, or each large tensor would fault in its pages anew.
test test-fast: export GLIBC_TUNABLES := glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824
# Scalar C++ compiles sooner, and the compiled models are tiny.
test test-fast: export TORCHINDUCTOR_VEC_ISA_OK := 0
test: $(VENV)/.dev $(VENV)/envs/torchtune/.ready $(VENV)/envs/torchtitan/.ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

test-fast: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m 'not slow and not hub and not gpu'

# The kernels go first and alone: after torch.compile, Triton assembles with torch's ptxas in place of its own.
test-gpu: $(VENV)/.dev $(VENV)/envs/torchtune/.ready
	TRITON_CACHE_DIR=$$(mktemp -d) $(BIN)/pytest -m gpu tests/kernels
	$(BIN)/pytest -m gpu

test-frameworks: $(VENV)/.dev $(patsubst %,$(VENV)/envs/%/.ready,axolotl llamafactory trl-images torchtitan-0.4)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m frameworks

sweep: $(VENV)/.runtime
	OMP_NUM_THREADS=1 $(BIN)/python tools/sweep.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(VENV)/.dev
	$(BIN)/python -m build --wheel

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

# A GPU build of torch brings its own Triton. A CPU build has none; this one compiles the kernels ahead of time.
# The tests start hundreds of Pythons, which the .pth file spares most garbage collection as they import and exit.
$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -c 'import triton' 2>/dev/null || [ "$$(uname)" != Linux ] || $(BIN)/pip install --quiet 'triton==3.7.1'
	echo 'import atexit, gc; gc.set_threshold(50000, 20, 20); atexit.register(gc.freeze)' > "$$($(BIN)/python $(SITE_PACKAGES))/quick_exit.pth"
	touch $@

# Frameworks whose requirements clash with ours get an environment each. What they do not replace comes from $(VENV).
# torchtitan comes without its own, which are mostly for its trainer.
PACKAGES_torchtune := torchtune==0.6.1 torchao==0.15.0
PACKAGES_torchtitan := --no-deps torchtitan==0.3.0 spmd_types==0.2.3 tyro docstring_parser typeguard

$(VENV)/envs/%/.ready: $(VENV)/.dev
	$(BIN)/python -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" > "$$($(@D)/bin/python $(SITE_PACKAGES))/base.pth"
	$(@D)/bin/python -m pip install --quiet $(PACKAGES_$*)
	touch $@

# These frameworks need another torch or another Python, so they take nothing from $(VENV). Each is several GB.
PACKAGES_torchvision := torch==2.14.1 torchvision==0.29.1
PACKAGES_axolotl := torch==2.14.1 axolotl==0.21.0
PACKAGES_torchtitan-0.4 := torch==2.15.0 torchtitan==0.4.0 torchao==0.18.0
$(VENV)/envs/axolotl/.ready: override PYTHON := $(AXOLOTL_PYTHON)

$(patsubst %,$(VENV)/envs/%/.ready,torchvision axolotl torchtitan-0.4): $(VENV)/envs/%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PACKAGES_$*) --editable .
	touch $@

# These two share torchvision's environment. LlamaFactory replaces transformers and accelerate with releases older
# than this package asks for, as it does for a user, and pip warns of that. That transformers needs an older kernels.
PACKAGES_llamafactory := llamafactory==0.9.5 transformers==5.6.0 accelerate==1.11.0 trl==0.24.0 kernels==0.12.3
PACKAGES_trl-images := trl==1.21.0 peft==0.22.0

$(patsubst %,$(VENV)/envs/%/.ready,llamafactory trl-images): $(VENV)/envs/%/.ready: $(VENV)/envs/torchvision/.ready
	$(<D)/bin/python -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(<D)/bin/python $(SITE_PACKAGES))')" > "$$($(@D)/bin/python $(SITE_PACKAGES))/base.pth"
	$(@D)/bin/python -m pip install --quiet $(PACKAGES_$*)
	touch $@
