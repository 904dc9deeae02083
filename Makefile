PYTHON ?= python3

# nle pins Gymnasium 1.2.0, so NetHack gets an environment of its own.
NEWEST := .venv
OLDEST := .venv-nle
DEMO := .venv-demo
EXTRAS := atari,mujoco,vizdoom,examples,test
TORCH := torch==2.13.0

# Modules are compiled when first imported, which is quicker than having pip compile them all.
unexport PYTHONDONTWRITEBYTECODE

# These judge how busy the cores are, so nothing runs beside them.
ALONE := tests/monitor/test_stalls.py tests/monitor/test_stats.py tests/monitor/test_openmp.py
# These mostly wait, and go well beside the rest.
WAITING := tests/engine tests/workers tests/storage tests/simulators/test_faults.py tests/tools tests/ray tests/install
# What depends on Gymnasium's version, and whatever needs NetHack.
ON_OLDEST := nethack or test_vector or test_wrappers or test_infos or test_properties \
	or test_registration or test_hosted or whole_episodes_equal_gymnasiums
LANES := test-most test-waiting test-oldest

.PHONY: demo test test-alone $(LANES) lint clean

demo: $(DEMO)/installed
	$(DEMO)/bin/vecenv bench Hopper-v5 --rounds 3 --seconds 0.5

test:
	$(MAKE) -j2 --output-sync --keep-going $(LANES)
	$(MAKE) test-alone

test-most: $(NEWEST)/installed
	$(NEWEST)/bin/pytest $(addprefix --ignore=,$(WAITING) $(ALONE))

test-waiting: $(NEWEST)/installed
	$(NEWEST)/bin/pytest $(WAITING) $(addprefix --ignore=,$(ALONE))

test-alone: $(NEWEST)/installed
	$(NEWEST)/bin/pytest $(ALONE)

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest --ignore=tests/ray -k "$(ON_OLDEST)"

lint: $(NEWEST)/installed
	$(NEWEST)/bin/ruff check
	$(NEWEST)/bin/ruff format --check
	$(NEWEST)/bin/mypy

clean:
	rm -rf $(NEWEST) $(OLDEST) $(DEMO)

$(DEMO)/installed: PACKAGES = -e ".[mujoco]"
$(OLDEST)/installed: PACKAGES = -e ".[$(EXTRAS),nle]" $(TORCH)
$(NEWEST)/installed: PACKAGES = -e ".[$(EXTRAS),vizdoom-maps,dm-control,sb3,ray,lint]" $(TORCH) \
	"envpool==1.2.5; python_version >= '3.11'" ipykernel jupyter_client

%/installed: pyproject.toml Makefile
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --no-compile $(PACKAGES)
	touch $@
