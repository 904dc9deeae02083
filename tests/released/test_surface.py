"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

import vecenv
from tests.released.surface import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
ENGINE_OPTIONS = {
    "num_workers": 1,
    "affinity": None,
    "context": "fork",
    "step_timeout": 60,
    "start_timeout": 60,
    "on_failure": "restart",
    "max_restarts": 1,
    "threads": 1,
    "devices": [0],
    "nice": 1,
    "record_dir": "crashes",
}


def accepts_the_same_calls(released, now):
    """Parameters may be added, after the positional ones and with a default."""
    if "keywords VAR_KEYWORD" in released and "terminate POSITIONAL_OR_KEYWORD =False" in now:
        released = released[:-1]  # EnvPool.close passed them on, and now names them.
    positional = [each for each in released if "POSITIONAL" in each]
    added = [each for each in now if each not in released]
    return (
        set(released) <= set(now)
        and now[: len(positional)] == positional
        and all("=" in each or " VAR_" in each for each in added)
    )


def test_every_released_name_signature_and_flag_is_still_there():
    now = surface()
    assert RELEASED.keys() - now.keys() == set()
    changed = [name for name, old in RELEASED.items() if old and name in now]
    assert [name for name in changed if not accepts_the_same_calls(RELEASED[name], now[name])] == []


@pytest.mark.parametrize("fast", [True, False])
def test_every_released_engine_option_is_accepted(fast):
    with vecenv.make_vec("CartPole-v1", 2, fast=fast, **ENGINE_OPTIONS) as envs:
        assert envs.reset(seed=0)[0].shape == (2, 4)
