PYTHON ?= python3

NEWEST := .venv
# nle pins Gymnasium 1.2.0, so NetHack gets an environment of its own.
OLDEST := .venv-nle
POOLS := .venv-pools
TRAINERS := .venv-trainers
DEMO := .venv-demo
WINDOWS := .venv-windows
EXTRAS := atari,mujoco,vizdoom,test
TORCH := torch==2.13.0

# Modules are compiled when first imported, which is quicker than having pip compile them all.
unexport PYTHONDONTWRITEBYTECODE

# Each lane is one pytest, which imports only what its own tests need: a process that holds torch
# or a simulator is slow to fork. A test is in the lane that lists the nearest of its folders.
core := tests
faults := tests/engine tests/workers
batched := tests/slices/batched
resuming := tests/storage tests/fronts tests/evaluation
scripts := tests/mirror tests/isolation
tools := tests/tools tests/monitor tests/cli
simulators := tests/envs tests/simulators tests/slices/batched/test_dm_control.py
envpool := tests/envpool
learning := tests/examples tests/test_sb3.py tests/released tests/pettingzoo \
	tests/slices/test_foreign.py
install := tests/install tests/system/test_macos.py
ray := tests/ray
pools := tests/envpool/extras
trainers := tests/trainers

# The lanes of `make test`, and those that need `installed-full` or system packages, or that start
# hundreds of programs. The longest come first, so that all end at about the same time.
BASIC := faults core resuming batched tools
FULL := ray scripts learning simulators install envpool
# Much of a lane's time is waiting, so one more than the cores keeps those busy.
JOBS ?= $(shell expr $$(nproc) + 1)
IN_PARALLEL = -j$(JOBS) --output-sync --keep-going --no-print-directory

# What depends on Gymnasium's version, and whatever needs NetHack.
ON_OLDEST := nethack or test_vector or test_wrappers or test_infos or test_properties \
	or test_dialects or test_generated or test_recognition or colour \
	or test_legacy_pool or test_registration \
	or (test_hosted and not ales) or (whole_episodes_equal_gymnasiums and v5)

REPORT := -q -rfEs --durations=10
PYTEST := bin/pytest $(REPORT)
UNMARKED := -m "not (slow or alone or needs)"
LISTED := $(foreach name,$(filter-out core,$(BASIC)) $(FULL) pools trainers,$($(name)))
lane = $(wildcard $($1)) $(addprefix --ignore=,$(filter $(addsuffix /%,$($1)),$(LISTED)))
marked = -m "$1 and not slow" $$(grep -rlw --include="test_*.py" mark.$1 tests)

.PHONY: demo test test-full $(addprefix test-,$(BASIC) $(FULL)) test-alone test-needs test-oldest \
	test-pools test-trainers test-slow test-windows test-windows-short lint clean

demo: $(DEMO)/installed
	$(DEMO)/bin/vecenv bench Hopper-v5 --rounds 3 --seconds 0.5

test:
	$(MAKE) $(IN_PARALLEL) $(addprefix test-,$(BASIC))
	$(MAKE) test-alone

# The first two have environments of their own, so they run while the others' packages install.
test-full:
	$(MAKE) $(IN_PARALLEL) $(addprefix test-,oldest windows-short $(FULL) pools trainers needs)

# A test that renders, or lacks a package, fails here on any machine until it is marked `needs`.
$(addprefix test-,$(BASIC)): test-%: $(NEWEST)/installed
	MUJOCO_GL=disable $(NEWEST)/$(PYTEST) --require-imports $(UNMARKED) $(call lane,$*)

$(addprefix test-,$(FULL)): test-%: $(NEWEST)/installed-full
	$(NEWEST)/$(PYTEST) $(UNMARKED) $(call lane,$*)

test-alone: $(NEWEST)/installed
	MUJOCO_GL=disable $(NEWEST)/$(PYTEST) --require-imports $(call marked,alone)

test-needs: $(NEWEST)/installed-full
	$(NEWEST)/$(PYTEST) $(call marked,needs)

test-oldest: $(OLDEST)/installed
	$(OLDEST)/$(PYTEST) --ignore=tests/ray -k "$(ON_OLDEST)"

test-pools: $(POOLS)/installed
	$(POOLS)/bin/python -m pytest $(REPORT) $(pools)

test-trainers: $(TRAINERS)/installed
	$(TRAINERS)/bin/python -m pytest $(REPORT) $(trainers)

# The full-size forms, and then the promised times with no slack.
test-slow: $(NEWEST)/installed-full $(OLDEST)/installed $(POOLS)/installed
	$(NEWEST)/$(PYTEST) -m slow
	$(POOLS)/bin/python -m pytest $(REPORT) -m slow $(pools)
	$(OLDEST)/$(PYTEST) tests/slices -k "test_hosted or whole_episodes_equal_gymnasiums"
	VECENV_TEST_SLACK=0 $(NEWEST)/$(PYTEST) tests/engine tests/simulators/test_faults.py

# Windows' own Python, under Wine. tests/windows/selection.py says which tests each form has.
test-windows: $(WINDOWS)/installed
	tests/windows/wine $(WINDOWS)/python/python.exe -m pytest $(REPORT)

test-windows-short: $(WINDOWS)/installed
	tests/windows/wine $(WINDOWS)/python/python.exe -m pytest $(REPORT) -m short

lint: $(NEWEST)/installed-full
	$(NEWEST)/bin/ruff check
	$(NEWEST)/bin/ruff format --check
	$(NEWEST)/bin/mypy
	$(NEWEST)/bin/lint-imports --no-cache

clean:
	rm -rf $(NEWEST) $(OLDEST) $(POOLS) $(TRAINERS) $(DEMO) $(WINDOWS)

$(DEMO)/installed: PACKAGES = -e ".[mujoco]"
# gym prints a notice when SB3 imports it, so it is kept apart from that.
$(OLDEST)/installed: PACKAGES = -e ".[$(EXTRAS),examples,nle]" $(TORCH) gym==0.26.2 mo-gymnasium
$(NEWEST)/installed: PACKAGES = -e ".[$(EXTRAS),box2d,minigrid,pettingzoo,sb3]" $(TORCH) mpe2 scipy

$(NEWEST)/installed-full: $(NEWEST)/installed
	$(NEWEST)/bin/pip install --quiet --no-compile -e ".[dm-control,examples,lint,ray,vizdoom-maps]" \
		"envpool==1.2.5; python_version >= '3.11'" ipykernel jupyter_client supersuit \
		"minari[hdf5]==0.6.*; python_version >= '3.11'"
	touch $@

# Layers over NEWEST. Meta-World and Gymnasium-Robotics need an older MuJoCo, EnvPool imports JAX
# wherever it finds it, and the trainers hold other packages back.
$(POOLS)/installed: PACKAGES = -e ".[highway,jax,metaworld,robotics]"
$(TRAINERS)/installed: PACKAGES = $(TORCH) "torchrl==0.15.*" "skrl==2.1.*" \
	"tianshou==2.1.*; python_version >= '3.11'"
$(POOLS)/installed $(TRAINERS)/installed: %/installed: $(NEWEST)/installed-full
	$(PYTHON) -m venv --without-pip $*
	echo "import site; site.addsitedir('$$(echo $(abspath $(NEWEST))/lib/*/site-packages)')" \
		> $$(echo $*/lib/*/site-packages)/newest.pth
	$*/bin/python -m pip install --quiet --no-compile --no-warn-conflicts $(PACKAGES)
	touch $@

$(WINDOWS)/installed: Makefile
	@command -v wine >/dev/null || { echo "This needs Wine: apt-get install wine wine64"; exit 1; }
	@command -v micromamba >/dev/null || { echo "This needs micromamba on PATH"; exit 1; }
	rm -rf $(WINDOWS)
	micromamba create --quiet --yes --prefix $(abspath $(WINDOWS))/python --platform win-64 \
		--override-channels --channel conda-forge python=3.11
	$(PYTHON) -m pip install --quiet --no-compile --no-warn-conflicts --only-binary :all: \
		--platform win_amd64 --python-version 3.11 --target $(WINDOWS)/python/Lib/site-packages \
		".[mujoco]" colorama hypothesis pytest pytest-timeout
	rm -r $(WINDOWS)/python/Lib/site-packages/vecenv
	tests/windows/wine winecfg -v win10
	touch $@

%/installed: pyproject.toml Makefile
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --no-compile $(PACKAGES)
	touch $@
