"""`vecenv.ray.Pool` on two nodes."""

import multiprocessing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Echo, echoes


def drain(pool, count):
    """The next `count` observations, by env."""
    found = {}
    while len(found) < count:
        observations, _, _, _, info = pool.recv(timeout=30)
        found.update(zip(info["env_id"].tolist(), observations.tolist(), strict=True))
    return found


class TestFirstReady:
    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls, on_ray, cluster):
        """Its workers have envs 0-1 and 2-3 on one node, and 4-5 on the other."""
        with on_ray.Pool(echoes(6, 4), 2, num_workers=3) as pool:
            yield pool

    def test_each_envs_trajectory_is_that_of_a_plain_loop(self, pool):
        pool.async_reset()
        pool.set_attr("episode", -1)
        pool.async_reset(seed=0)
        twins = [gym.wrappers.Autoreset(Echo(env, 4)) for env in range(6)]
        expected = {env: (twin.reset()[0], 0.0, False, False) for env, twin in enumerate(twins)}
        steps, random = np.zeros(6, int), np.random.default_rng(0)
        while steps.min() < 20:
            *columns, info = pool.recv()
            ids, actions = info["env_id"], random.integers(99, size=2)
            assert info["index"].tolist() == ids.tolist()
            for row, env in enumerate(ids):
                np.testing.assert_equal(tuple(column[row] for column in columns), expected[env])
                expected[env] = twins[env].step(actions[row])[:4]
            pool.send(actions, ids)
            steps[ids] += 1

    def test_a_stuck_env_holds_back_no_other_worker_even_on_its_node(self, pool, tmp_path):
        pool.async_reset()
        drain(pool, 6)
        pool.set_attr("gate", str(tmp_path / "open"), 0)
        pool.send(np.arange(6), np.arange(6))
        assert sorted(drain(pool, 4)) == [2, 3, 4, 5]
        pool.send([7, 8], [3, 2])  # Their node is still waiting for env 0.
        assert {env: row[3] for env, row in drain(pool, 2).items()} == {3: 7, 2: 8}
        with pytest.raises(multiprocessing.TimeoutError):
            pool.recv(timeout=0.05)
        with pytest.raises(vecenv.SlotOwnershipError, match="env 0 is still in flight"):
            pool.send([1, 1], [5, 0])
        (tmp_path / "open").touch()
        assert sorted(drain(pool, 2)) == [0, 1]
        pool.set_attr("gate", None)

    def test_many_resets_in_a_row_give_only_the_last_ones_results(self, pool):
        pool.async_reset()
        pool.set_attr("episode", 0)
        for _ in range(12):
            pool.async_reset()
        assert drain(pool, 6) == {env: [env, 12, 0, -1] for env in range(6)}

    def test_an_env_that_raised_is_the_callers_to_reset(self, pool):
        pool.async_reset()
        drain(pool, 6)
        pool.send([1, -1], [0, 5])
        with pytest.raises(ArithmeticError, match="env 5 in step") as caught:
            pool.recv()
        assert caught.value.node == pool.nodes[1].node_id
        pool.async_reset(env_id=[5])
        assert {env: row[3] for env, row in drain(pool, 2).items()} == {0: 1, 5: -1}


def test_an_ordered_pool_equals_the_local_one_to_the_bit(on_ray, cluster):
    def run(pool):
        pool.action_space.seed(0)
        pool.async_reset(seed=3)
        results = [pool.recv()]
        for _ in range(60):
            results.append(pool.step(pool.action_space.sample(), results[-1][4]["env_id"]))
        return results

    env_fns = [partial(gym.make, "Pendulum-v1", max_episode_steps=7)] * 5
    with on_ray.Pool(env_fns, 3, ordered=True, cpus_per_node=1) as pool:
        found = run(pool)
    with vecenv.Pool(env_fns, 3, ordered=True, num_workers=0) as local:
        assert_same(found, run(local))
    assert any(truncated.any() for _, _, _, truncated, _ in found)
