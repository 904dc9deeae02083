"""Large observations are views of shared memory, and still never change."""

import gc
import multiprocessing
import pickle
import sys
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.support.envs import Frames, frame
from tests.support.lockstep import SAME_STEP, quick

FRAMES = [partial(Frames, index) for index in range(3)]
GO = [0, 0, 0]


@pytest.fixture(params=[0, 2], ids=["no workers", "two workers"])
def envs(request):
    with vecenv.AsyncVectorEnv(FRAMES, **quick(request.param)) as envs:
        yield envs


def shows(observations, *calls):
    """Whether each env's row is all of its frame after that many calls."""
    calls = calls * 3 if len(calls) == 1 else calls
    return all((row == frame(env, calls[env])).all() for env, row in enumerate(observations))


def run(envs, steps=8):
    for _ in range(steps):
        envs.step(GO)


def test_dropped_batches_are_recycled_and_not_copied(envs):
    envs.reset()
    addresses = set()
    for step in range(2, 30):
        observations = envs.step(GO)[0]
        assert shows(observations, step) and not observations.flags.owndata
        addresses.add(observations.ctypes.data)
    assert len(addresses) <= 4


def test_kept_batches_never_change_even_after_close(envs):
    kept = [envs.reset()[0], *(envs.step(GO)[0] for _ in range(10))]
    envs.close()
    gc.collect()
    assert all(shows(observations, calls) for calls, observations in enumerate(kept, 1))
    kept[0][:] = 0
    assert shows(kept[1], 2)


@pytest.mark.parametrize(
    "view",
    [
        lambda batch: batch[2, 5:7, ::3],
        lambda batch: batch.T.reshape(3, 160, 160, 3)[..., 2],
        lambda batch: batch[2].view(np.int8),
        lambda batch: memoryview(batch[2]),
        lambda batch: np.frombuffer(batch[2], np.uint8),
        lambda batch: np.broadcast_to(batch[2], (2, 160, 160, 3)),
        lambda batch: np.lib.stride_tricks.sliding_window_view(batch[2], 2, 0),
        lambda batch: np.ma.masked_array(batch)[2],
        lambda batch: np.from_dlpack(batch[2]),
    ],
)
def test_any_view_keeps_its_batch(view):
    with vecenv.AsyncVectorEnv(FRAMES, num_workers=0) as envs:
        kept = view(envs.reset()[0])
        run(envs)
        assert (np.asarray(kept) == frame(2, 1)).all()


def test_a_tensor_keeps_its_batch():
    torch = pytest.importorskip("torch")
    with vecenv.AsyncVectorEnv(FRAMES, num_workers=0) as envs:
        kept = torch.as_tensor(envs.reset()[0])[2, 0]
        run(envs)
        assert set(kept.flatten().tolist()) == {frame(2, 1)}


def test_a_batch_can_be_pickled(envs):
    assert shows(pickle.loads(pickle.dumps(envs.reset()[0])), 1)


def test_a_forked_child_keeps_the_batch_that_the_parent_dropped(envs):
    context = multiprocessing.get_context("fork")
    kept, go_on = [envs.reset()[0]], context.Event()
    child = context.Process(
        target=lambda: sys.exit(0 if go_on.wait(60) and shows(kept[0], 1) else 1)
    )
    child.start()
    kept.clear()
    run(envs)
    go_on.set()
    child.join()
    assert child.exitcode == 0
    child.close()
    assert shows(envs.step(GO)[0], 10)


def test_final_observations_never_change():
    with vecenv.AsyncVectorEnv(FRAMES, autoreset_mode=SAME_STEP, **quick(2)) as envs:
        envs.reset()
        finals = [envs.step([1, 1, 1])[4]["final_obs"] for _ in range(6)]
    assert all(shows(final, 2 * step) for step, final in enumerate(finals, 1))


@pytest.mark.parametrize(("num_workers", "examples"), [(0, 40), (2, 4)])
def test_no_order_of_keeping_dropping_scribbling_and_resetting_changes_a_batch(
    num_workers, examples
):
    masks = st.none() | st.lists(st.booleans(), min_size=3, max_size=3).filter(any)
    fates = st.sampled_from(["keep", "keep", "drop", "scribble", "drop the oldest"])

    @settings(max_examples=examples)
    @given(st.lists(st.tuples(masks, fates), min_size=8, max_size=20))
    def check(script):
        with vecenv.AsyncVectorEnv(FRAMES, **quick(num_workers)) as envs:
            envs.reset()
            calls, kept = np.ones(3, int), []
            for mask, fate in script:
                if mask is None:
                    batch = envs.step(GO)[0]
                else:
                    batch = envs.reset(options={"reset_mask": np.array(mask)})[0]
                calls = calls + (1 if mask is None else mask)
                assert shows(batch, *calls)
                if fate == "keep":
                    kept.append((batch, calls))
                elif fate == "scribble":
                    batch[:] = 255
                elif fate == "drop the oldest":
                    del kept[:1]
                del batch
                assert all(shows(old, *then) for old, then in kept)

    check()


def test_lending_goes_on_after_forks_and_a_forks_writes_are_its_own(envs):
    def scribble():
        batch[...] = 255

    envs.reset()
    for calls in range(2, 7):
        batch = envs.step(GO)[0]
        child = multiprocessing.get_context("fork").Process(target=scribble)
        child.start()
        child.join()
        assert child.exitcode == 0 and shows(batch, calls) and not batch.flags.owndata
        child.close()
