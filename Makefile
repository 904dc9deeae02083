PYTHON ?= python3

# nle pins Gymnasium 1.2.0, so NetHack gets an environment of its own.
NEWEST := .venv
OLDEST := .venv-nle
DEMO := .venv-demo
EXTRAS := atari,mujoco,vizdoom,examples,test
TORCH := torch==2.13.0

.PHONY: demo test test-newest test-oldest lint clean

demo: $(DEMO)/installed
	$(DEMO)/bin/vecenv bench Hopper-v5 --rounds 3 --seconds 0.5

test: test-newest test-oldest

test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/pytest

# What depends on Gymnasium's version, and whatever needs NetHack.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest -k "nethack or not (faults or tuning or training or envpool or install or cluster)"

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
	$*/bin/pip install --quiet $(PACKAGES)
	$*/bin/python -m compileall -q vecenv
	touch $@
