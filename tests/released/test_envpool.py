"""Checkpoints of version 1, of EnvPool's ids whose envs have changed since."""

import pickle
import re

import numpy as np
import pytest

import vecenv
from tests.released.test_checkpoints import FOLDER
from tests.support.compare import assert_same
from vecenv.envpool import make_gymnasium
from vecenv.envpool.tasks import dm_control


def run_up(pool):
    pool.reset()
    actions = np.full((1, *pool.action_space.shape), 0.1)
    for _ in range(3):
        pool.step(actions)
    pool.send(actions)
    return actions


@pytest.mark.parametrize(
    ("task_id", "name"), [("Pusher-v4", "pusher"), ("Humanoid-v3", "humanoid")]
)
def test_the_error_gives_the_options_with_which_a_stored_checkpoint_resumes(task_id, name):
    state = pickle.loads((FOLDER / f"v1-{name}.pickle").read_bytes())
    with make_gymnasium(task_id, num_workers=0) as pool, pytest.raises(vecenv.VecEnvError) as error:
        pool.load_state_dict(state)
    options = eval(f"dict({re.search('Pass (.*) to make', str(error.value))[1]})")
    options |= {"num_workers": 0, "seed": 1}
    with make_gymnasium(task_id, **options) as unbroken, make_gymnasium(task_id, **options) as pool:
        actions = run_up(unbroken)
        pool.load_state_dict(state)
        assert_same(pool.recv(), unbroken.recv(), 1e-4)  # Another processor made the sample.
        assert_same(pool.step(actions), unbroken.step(actions), 1e-4)


@pytest.mark.parametrize("frames", [1, 2])
def test_a_quadruped_that_was_saved_without_its_origin_resumes(frames, monkeypatch):
    """A stored one would take 1.4 MB, so this saves the envs as version 1 built them."""
    pytest.importorskip("dm_control")
    options = {"num_workers": 0, "seed": 1, "frame_stack": frames}
    with monkeypatch.context() as patch:
        patch.setattr(dm_control, "_with_origin", lambda env_fn, frames: env_fn())
        with make_gymnasium("QuadrupedWalk-v1", **options) as old:
            run_up(old)
            state, queued = {**old.state_dict(), "version": 1}, old.recv()
    with make_gymnasium("QuadrupedWalk-v1", **options) as pool:
        actions = run_up(pool)
        pool.recv()
        expected = [pool.step(actions) for _ in range(3)]
        pool.load_state_dict(state)
        assert_same(pool.recv(), queued)
        expected[0][0]["origin"][0, : frames - 1] = 0  # A frame from before the load.
        assert_same([pool.step(actions) for _ in range(3)], expected)
