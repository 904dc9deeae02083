"""`Pool`: batches, order, fairness and misuse."""

import multiprocessing
import os
import sys
import threading
import time
from collections import defaultdict
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Frames, Scripted, echoes, frame
from tests.support.lockstep import DISABLED, MODES, SAME_STEP, oracle, quick


def ids_of(batch):
    return batch[4]["env_id"].tolist()


@pytest.fixture(params=[0, 2], ids=["no workers", "two workers"])
def pool(request):
    """Four envs, all of them the caller's."""
    with vecenv.Pool(echoes(4), 2, **quick(request.param)) as pool:
        pool.async_reset()
        pool.recv(), pool.recv()
        yield pool


def test_spaces_describe_one_batch(pool):
    assert (pool.num_envs, pool.batch_size) == (4, 2)
    pool.send(abs(pool.action_space.sample()), [3, 0])
    batch = pool.recv()
    assert batch[0] in pool.observation_space and batch[0][0] in pool.single_observation_space
    assert batch[4]["env_id"].dtype == np.int32 and "_env_id" not in batch[4]


@pytest.mark.parametrize("batch_size", [0, -1, 1.5, 5])
def test_an_impossible_batch_size_is_refused(batch_size):
    with pytest.raises(ValueError, match="batch_size"):
        vecenv.Pool(echoes(4), batch_size)


def circulate(pool, rounds):
    """Check each row against what was sent to its env, and return the ids of each batch."""
    sent, steps = np.full(pool.num_envs, -1), np.zeros(pool.num_envs, int)
    batches = []
    pool.async_reset()
    for turn in range(rounds):
        observations, _, _, _, info = pool.recv()
        ids = info["env_id"]
        assert len(np.unique(ids)) == len(ids) == pool.batch_size
        assert (info["index"] == ids).all()
        expected = np.stack([ids, 0 * ids, steps[ids], sent[ids]], 1)
        assert np.array_equal(observations, expected)
        sent[ids], steps[ids] = 1000 * ids + turn, steps[ids] + 1
        pool.send(sent[ids], ids)
        batches.append(ids.tolist())
    return batches


@pytest.mark.parametrize(
    ("num_envs", "batch_size"),
    [(300, 255), (512, 256), (257, 257), (2048, 1024), (3000, 2560), (66_000, 65_537)],
)
def test_large_batches_hold_each_envs_own_result(num_envs, batch_size):
    with vecenv.Pool(echoes(num_envs), batch_size, **quick(2)) as pool:
        assert len(circulate(pool, 2)) == 2


@pytest.mark.parametrize("batch_size", [1, 2, 5, 7, None])
def test_any_batch_size_works_on_any_split(batch_size):
    with vecenv.Pool(echoes(7), batch_size, **quick(3)) as pool:
        assert {len(batch) for batch in circulate(pool, 60)} == {batch_size or 7}


@pytest.mark.parametrize("batch_size", [1, 3, 5, 7])
def test_ordered_batches_come_in_rotation(batch_size):
    with vecenv.Pool(echoes(7), batch_size, ordered=True, **quick(3)) as pool:
        for _ in range(2):  # A reset of all envs starts the rotation again.
            pool.set_attr("episode", -1)
            order = [env for batch in circulate(pool, 9) for env in batch]
            assert order == [turn % 7 for turn in range(9 * batch_size)]


def test_a_refused_reset_keeps_the_rotation():
    with vecenv.Pool(echoes(4), 2, ordered=True, **quick(2)) as pool:
        pool.async_reset()
        pool.recv()
        with pytest.raises(TypeError, match="cannot be pickled"):
            pool.async_reset(options={"lock": threading.Lock()})
        assert ids_of(pool.recv()) == [2, 3]


def test_an_ordered_run_is_the_same_with_any_workers():
    runs = []
    for num_workers in (0, 2, 3):
        env_fns = [partial(gym.make, "CartPole-v1")] * 5
        with vecenv.Pool(env_fns, 2, ordered=True, **quick(num_workers)) as pool:
            pool.action_space.seed(0)
            pool.async_reset(seed=123)
            run = [pool.recv()]
            for _ in range(150):
                run.append(pool.step(pool.action_space.sample(), run[-1][4]["env_id"]))
        runs.append(run)
    assert any(batch[2].any() for batch in runs[0])
    assert_same(runs[1:], [runs[0]] * 2)


def test_no_ready_env_starves():
    with vecenv.Pool(echoes(7), 2, **quick(3)) as pool:
        pool.async_reset()
        order = []
        for _ in range(70):
            pool.get_attr("steps")  # A call waits for what is in flight, so now all are ready.
            ids = pool.recv()[4]["env_id"]
            pool.send([1, 1], ids)
            order += ids.tolist()
    # An env waits for the six others at most, and so comes in any four batches running.
    assert all(len(set(order[start : start + 8])) == 7 for start in range(0, 134, 2))


def test_results_come_in_the_order_in_which_they_finished(pool):
    for env in (3, 0, 2, 1):
        pool.send([env], [env])
        pool.get_attr("steps")
    assert [ids_of(pool.recv()), ids_of(pool.recv())] == [[3, 0], [2, 1]]


def test_a_stalled_worker_holds_up_no_other_and_a_timeout_loses_nothing(tmp_path):
    with vecenv.Pool(echoes(4), 2, **quick(2)) as pool:
        pool.async_reset()
        pool.recv(), pool.recv()
        pool.set_attr("gate", tmp_path / "gate", env_id=0)
        pool.send([10, 11, 12, 13], [0, 1, 2, 3])
        for _ in range(50):
            assert sorted(ids_of(pool.recv())) == [2, 3]
            pool.send([1, 1], [2, 3])
        pool.recv()
        assert pool.get_attr("steps", env_id=[2, 3]) == (51, 51)
        pool.send([22], [2])
        pool.get_attr("steps", env_id=2)
        for timeout in (0, 0.05):
            with pytest.raises(multiprocessing.TimeoutError, match=r"1 env\(s\) short"):
                pool.recv(timeout)
        (tmp_path / "gate").touch()
        assert pool.recv()[1].tolist() == [22, 10]
        assert pool.step([23], [3])[1].sum() == 11 + 23


def test_an_env_is_returned_before_a_slow_one_behind_it_in_its_worker(tmp_path):
    with vecenv.Pool(echoes(2), 1, **quick(1)) as pool:
        pool.async_reset()
        pool.recv(), pool.recv()
        pool.set_attr("gate", tmp_path / "gate", env_id=1)
        pool.send([10, 11], [0, 1])
        assert ids_of(pool.recv(timeout=60)) == [0]
        (tmp_path / "gate").touch()
        assert ids_of(pool.recv()) == [1]


def row_of(tree, row):
    """One env's part of a batched result, without the keys that its masks deny it."""
    if isinstance(tree, tuple):
        return tuple(row_of(part, row) for part in tree)
    if not isinstance(tree, dict):
        return tree[row]
    keys = sorted(key for key in tree if f"_{key}" in tree and tree[f"_{key}"][row])
    return {key: row_of(tree[key], row) for key in keys}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ordered", [False, True])
def test_each_envs_trajectory_is_that_of_a_plain_loop(mode, ordered):
    env_fn = partial(gym.make, "Hopper-v5", max_episode_steps=8)
    random, rows, moves = np.random.default_rng(0), defaultdict(list), defaultdict(list)
    with vecenv.Pool([env_fn] * 5, 2, ordered=ordered, autoreset_mode=mode, **quick(2)) as pool:
        pool.async_reset(seed=40)
        for _ in range(60):
            batch = pool.recv()
            for row, env in enumerate(ids_of(batch)):
                rows[env].append(row_of(batch, row))
                ended = mode is DISABLED and (batch[2][row] or batch[3][row])
                moves[env].append(None if ended else random.random((1, 3)))
                if ended:
                    pool.async_reset(env_id=env)
                else:
                    pool.send(moves[env][-1], env)
    for env, found in rows.items():
        with oracle([env_fn], mode) as sync:
            expected = []
            for k, move in enumerate([None, *moves[env][:-1]]):
                if move is None:
                    observations, info = sync.reset(seed=None if k else 40 + env)
                    batch = observations, np.zeros(1), np.zeros(1, bool), np.zeros(1, bool), info
                else:
                    batch = sync.step(move)
                expected.append(row_of(batch, 0))
        assert_same(found, expected)
    assert any(row[3] for found in rows.values() for row in found)


def test_large_and_final_observations_never_change():
    env_fns = [partial(Frames, index) for index in range(4)]
    with vecenv.Pool(env_fns, 2, ordered=True, autoreset_mode=SAME_STEP, **quick(2)) as pool:
        pool.async_reset()
        batches = [pool.recv()]
        for _ in range(9):
            batches.append(pool.step([1, 1], ids_of(batches[-1])))
    for turn, (observations, _, _, _, info) in enumerate(batches[2:], 2):
        for row, env in enumerate(info["env_id"].tolist()):
            assert (observations[row] == frame(env, turn // 2 * 2 + 1)).all()
            assert (info["final_obs"][row] == frame(env, turn // 2 * 2)).all()


def test_a_change_of_dtype_leaves_the_actions_in_flight_alone(tmp_path):
    class Gated(Scripted):
        def step(self, action):
            while not (tmp_path / "gate").exists():
                time.sleep(0.005)
            return super().step(action)

    batches = [np.full((1, 3), 0.1), np.full((1, 3), 7, np.int8), [[0.5, 1.5, 2.5]], [[1, 2, 0.5]]]
    env_fns = [partial(Gated, None, spaces.Box(0, 1, (3,)))] * 4
    with vecenv.Pool(env_fns, **quick(1)) as pool:
        pool.async_reset()
        pool.recv()
        for env, batch in zip((3, 1, 2, 0), batches, strict=True):
            pool.send(batch, env)
        (tmp_path / "gate").touch()
        found = pool.get_attr("actions", env_id=[3, 1, 2, 0])
    assert_same(found, tuple([batch[0]] for batch in batches))


@pytest.mark.parametrize(
    "env_id", [[3, 1], (3, 1), range(3, 0, -2), np.array([3, 1], np.uint8), np.array([1, 3])[::-1]]
)
def test_ids_and_actions_may_be_any_sequence(env_id):
    with vecenv.Pool(echoes(4), 2, num_workers=0) as pool:
        pool.async_reset()
        pool.recv(), pool.recv()
        observations = pool.step((30, 10), env_id)[0]
    assert sorted(observations.tolist()) == [[1, 0, 1, 10], [3, 0, 1, 30]]


@pytest.mark.parametrize(
    ("actions", "env_id", "error", "message"),
    [
        ([1, 1], [0, -1], ValueError, "env_id -1 is out of range: ids run from 0 to 3"),
        ([1, 1], [0, 4], ValueError, "env_id 4 is out of range"),
        ([1, 1], np.array([0, 2**32 + 1]), ValueError, "env_id 4294967297 is out of range"),
        ([1, 1], [0, 2**64 + 1], ValueError, "out of range"),
        ([1, 1], [-1, 2**63], ValueError, "out of range"),
        ([1, 1, 1], [2, 0, 2], ValueError, "env 2 more than once"),
        ([1, 1], [0.0, 1.0], TypeError, "flat sequence of integers"),
        ([1, 1], [True, False], TypeError, "flat sequence of integers"),
        ([1, 1], [[0, 1]], TypeError, "flat sequence of integers"),
        ([1, 1], [0, [1, 2]], TypeError, "flat sequence of integers"),
        ([1, 1], None, TypeError, "flat sequence of integers"),
        ([1], [0, 1], ValueError, "holds 1 actions for 2 envs"),
        (np.ones((2, 3)), [0, 1], ValueError, r"must have shape \(\); found \(3,\)"),
        ([1, [1, 2]], [0, 1], ValueError, r"must have shape \(\); found \(2,\)"),
    ],
)
def test_a_refused_send_steps_no_env(actions, env_id, error, message):
    with vecenv.Pool(echoes(4), num_workers=0) as pool:
        pool.async_reset()
        pool.step([1] * 4, pool.recv()[4]["env_id"])
        with pytest.raises(error, match=message):
            pool.send(actions, env_id)
        assert pool.step([2] * 4, range(4))[0][:, 2:].tolist() == [[2, 2]] * 4


def test_ids_that_the_caller_changed_in_place_are_checked(pool):
    ids = pool.step([1, 1], [0, 1])[4]["env_id"]
    ids[0] = 9
    with pytest.raises(ValueError, match="env_id 9 is out of range"):
        pool.send([1, 1], ids)


def test_a_second_send_to_an_env_in_flight_is_refused(pool):
    pool.send([5], [1])
    with pytest.raises(vecenv.SlotOwnershipError, match="env 1 is still in flight"):
        pool.send([6, 7], [0, 1])
    assert sorted(pool.step([8], [0])[0].tolist()) == [[0, 0, 1, 8], [1, 0, 1, 5]]


def test_recv_with_too_little_in_flight_fails_at_once(pool):
    pool.send([5], [1])
    pool.send([], [])
    with pytest.raises(vecenv.SlotOwnershipError, match="needs 2 envs in flight and has 1"):
        pool.recv()


def test_an_ordered_recv_names_the_env_that_it_lacks():
    with vecenv.Pool(echoes(4), 2, ordered=True, num_workers=0) as pool:
        pool.async_reset()
        pool.recv(), pool.recv()
        pool.send([1, 1, 1], [0, 2, 3])
        with pytest.raises(vecenv.SlotOwnershipError, match="needs env 1 next"):
            pool.recv()


def test_chosen_envs_are_reset_with_their_own_seeds(pool):
    pool.async_reset(seed=10, options={"level": 2}, env_id=[3, 1])
    assert sorted(ids_of(pool.recv())) == [1, 3]
    mask = {"reset_mask": np.array([True, True, False, False])}
    pool.async_reset(seed=[5, 6, 7, 8], options=mask)
    assert [resets[1:] for resets in pool.get_attr("resets")] == [
        [(5, None)],
        [(11, {"level": 2}), (6, None)],
        [],
        [(13, {"level": 2})],
    ]
    with pytest.raises(ValueError, match="not both"):
        pool.async_reset(options=mask, env_id=0)


def test_any_number_of_resets_may_pile_up(pool):
    for _ in range(300):
        pool.async_reset()
    assert [pool.recv()[0][:, 1].tolist() for _ in range(2)] == [[300, 300]] * 2


def test_an_env_that_raised_is_handed_back_and_the_others_stay_queued(pool):
    pool.send([-1, 7], [2, 3])
    with pytest.raises(ArithmeticError, match="env 2 in step"):
        pool.recv()
    with pytest.raises(ResetNeeded, match="env 2"):
        pool.send([1], [2])
    pool.async_reset(env_id=2)
    assert sorted(pool.recv()[0].tolist()) == [[2, 1, 0, -1], [3, 0, 1, 7]]


def test_use_after_close_is_refused(pool):
    pool.send([1, 1], [0, 1])
    pool.close()
    for use in (pool.recv, pool.async_reset, pool.render, lambda: pool.send([1], [2])):
        with pytest.raises(ClosedEnvironmentError):
            use()


def test_starting_many_envs_does_not_search_the_machine_for_engines(monkeypatch):
    monkeypatch.setitem(sys.modules, "vizdoom", sys.modules.get("vizdoom", object()))
    children, parent = psutil.Process.children, os.getpid()

    def only_in_the_parent(process, **keywords):
        assert os.getpid() == parent
        return children(process, **keywords)

    monkeypatch.setattr(psutil.Process, "children", only_in_the_parent)
    with vecenv.Pool(echoes(8), 4, **quick(2)) as pool:
        assert len(circulate(pool, 4)) == 4
