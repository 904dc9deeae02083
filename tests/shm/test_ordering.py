"""Every read of shared memory follows an acquire that matches the release after its write."""

import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import vecenv
from tests.engine.test_state import raising_at_line
from tests.support.envs import echoes
from tests.support.lockstep import quick

MODEL = Path(__file__).with_name("signalling.pml")
BY_COUNTERS = "PARENT_TRUSTS_COUNTER WORKER_TRUSTS_COUNTER POSTS_AGAIN LOSES_TOKEN"


def search(switches):
    assert shutil.which("spin"), "This test needs the spin model checker (apt install spin)."
    shutil.copy(MODEL, ".")
    defines = [f"-D{switch}" for switch in switches.split()]
    subprocess.run(["spin", *defines, "-a", MODEL.name], check=True, capture_output=True)
    subprocess.run(["cc", "-DSAFETY", "-w", "-o", "pan", "pan.c"], check=True)
    found = subprocess.run(["./pan", "-w20"], capture_output=True, text=True).stdout
    assert "max search depth too small" not in found
    return found


@pytest.mark.needs("spin and cc")
@pytest.mark.parametrize("switches", ["", f"{BY_COUNTERS} IN_ORDER"])
def test_tokens_are_sound_on_any_memory_and_counters_on_memory_that_keeps_order(switches):
    found = search(switches)
    assert "errors: 0" in found and "Search not completed" not in found, found


@pytest.mark.needs("spin and cc")
@pytest.mark.parametrize(
    ("switches", "fault"),
    [
        ("PARENT_TRUSTS_COUNTER", "assertion violated (parents"),
        ("WORKER_TRUSTS_COUNTER POSTS_AGAIN", "assertion violated (workers"),
        ("LOSES_TOKEN", "invalid end state"),
    ],
)
def test_the_model_finds_a_stale_read_or_a_hang_without_each_rule(switches, fault):
    assert f"pan:1: {fault}" in search(switches)


@pytest.mark.parametrize("batch_size", [4, 2])
def test_an_exception_at_any_line_leaves_one_token_for_each_entry(batch_size):
    """What the model takes for granted."""
    with vecenv.Pool(echoes(4), batch_size, **quick(2)) as pool:
        pool.async_reset()
        pool.drain()
        ids = np.arange(batch_size)
        for line in itertools.count():
            with raising_at_line(line) as raised:
                pool.step(ids, ids)
            pool.drain()
            for link in pool._engine._backend._backend._links:
                assert link.channel.done.count() == link.replies_read >= link.sent
                assert link.channel.go.count() == 0  # A token too many would be left, or served.
            if not raised:
                break
    assert line > 50
