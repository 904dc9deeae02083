PYTHON ?= python3

# nle pins Gymnasium 1.2.0, so NetHack gets an environment of its own.
NEWEST := .venv
OLDEST := .venv-nle
POOLS := .venv-pools
TRAINERS := .venv-trainers
DEMO := .venv-demo
WINDOWS := .venv-windows
EXTRAS := atari,mujoco,vizdoom,examples,test
TORCH := torch==2.13.0

# Modules are compiled when first imported, which is quicker than having pip compile them all.
unexport PYTHONDONTWRITEBYTECODE

# Each lane is one pytest, which imports only what its own tests need: a process that holds torch
# or a simulator is slow to fork. A test that no lane lists is in `core`.
ray := tests/ray
simulators := tests/envpool tests/envs tests/simulators tests/slices/batched tests/cli
faults := tests/engine tests/workers tests/storage
learning := tests/examples tests/test_sb3.py tests/released tests/pettingzoo \
	tests/slices/test_foreign.py
install := tests/install
tools := tests/tools tests/monitor
core := tests $(addprefix --ignore=,$(ray) $(simulators) $(faults) $(learning) $(install) $(tools))
# The longest come first, so that all end at about the same time.
LANES := simulators core faults ray oldest learning pools install tools
# Much of a lane's time is waiting, so one more than the cores keeps those busy.
JOBS ?= $(shell expr $$(nproc) + 1)

# What depends on Gymnasium's version, and whatever needs NetHack.
ON_OLDEST := nethack or test_vector or test_wrappers or test_infos or test_properties \
	or test_dialects or test_generated or test_recognition or colour \
	or test_legacy_pool or test_registration \
	or (test_hosted and not ales) or (whole_episodes_equal_gymnasiums and v5)
PYTEST := $(NEWEST)/bin/pytest -q

.PHONY: demo test test-alone test-oldest test-pools test-slow test-trainers test-windows \
	test-windows-short lint clean

demo: $(DEMO)/installed
	$(DEMO)/bin/vecenv bench Hopper-v5 --rounds 3 --seconds 0.5

test:
	$(MAKE) -j$(JOBS) --output-sync --keep-going $(addprefix test-,$(LANES))
	$(MAKE) test-alone

test-%: $(NEWEST)/installed
	$(PYTEST) -m "not slow and not alone" $(or $($*),$(error There is no lane called $*))

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest -q --ignore=tests/ray -k "$(ON_OLDEST)"

test-pools: $(POOLS)/installed
	$(POOLS)/bin/python -m pytest -q tests/envpool/extras

test-trainers: $(TRAINERS)/installed
	$(TRAINERS)/bin/python -m pytest -q tests/trainers

test-alone: $(NEWEST)/installed
	$(PYTEST) -m "alone and not slow" $$(grep -rl --include="test_*.py" mark.alone tests)

# The full-size forms, and then the promised times with no slack.
test-slow: $(NEWEST)/installed $(OLDEST)/installed $(POOLS)/installed
	$(PYTEST) -m slow
	$(POOLS)/bin/python -m pytest -q -m slow tests/envpool/extras
	$(OLDEST)/bin/pytest -q tests/slices -k "test_hosted or whole_episodes_equal_gymnasiums"
	VECENV_TEST_SLACK=0 $(PYTEST) tests/engine tests/simulators/test_faults.py

# Windows' own Python, under Wine. tests/windows/selection.py says which tests each form has.
test-windows: $(WINDOWS)/installed
	tests/windows/wine $(WINDOWS)/python/python.exe -m pytest -q

test-windows-short: $(WINDOWS)/installed
	tests/windows/wine $(WINDOWS)/python/python.exe -m pytest -q -m short

lint: $(NEWEST)/installed
	$(NEWEST)/bin/ruff check
	$(NEWEST)/bin/ruff format --check
	$(NEWEST)/bin/mypy
	$(NEWEST)/bin/lint-imports --no-cache

clean:
	rm -rf $(NEWEST) $(OLDEST) $(POOLS) $(TRAINERS) $(DEMO) $(WINDOWS)

$(DEMO)/installed: PACKAGES = -e ".[mujoco]"
# gym prints a notice when SB3 imports it, so it is kept apart from that.
$(OLDEST)/installed: PACKAGES = -e ".[$(EXTRAS),nle]" $(TORCH) gym==0.26.2 mo-gymnasium
$(NEWEST)/installed: PACKAGES = -e ".[$(EXTRAS),vizdoom-maps,dm-control,box2d,minigrid,pettingzoo,sb3,ray,lint]" $(TORCH) \
	"envpool==1.2.5; python_version >= '3.11'" ipykernel jupyter_client mpe2 supersuit

# Layers over NEWEST. Meta-World and Gymnasium-Robotics need an older MuJoCo, EnvPool imports JAX
# wherever it finds it, and the trainers hold other packages back.
$(POOLS)/installed: PACKAGES = -e ".[highway,jax,metaworld,robotics]"
$(TRAINERS)/installed: PACKAGES = $(TORCH) "torchrl==0.15.*" "skrl==2.1.*" \
	"tianshou==2.1.*; python_version >= '3.11'"
$(POOLS)/installed $(TRAINERS)/installed: %/installed: $(NEWEST)/installed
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
