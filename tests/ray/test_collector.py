"""The collector and `map` on two simulated nodes."""

import os
import signal
from functools import partial

import numpy as np
import pytest

import vecenv
from tests.collector.oracle import (
    MEMORY,
    Loop,
    assert_consistent,
    assert_equal,
    remember,
    steer,
    walks,
)
from tests.support.compare import assert_same


def test_batches_equal_the_local_ones_with_one_exchange_per_node(on_ray, cluster, monkeypatch):
    def policy(scale, obs, state):
        actions, extras, state = remember(None, obs, state)
        return actions + scale * np.random.normal(size=actions.shape), extras, state

    from vecenv.ray.link import NodeLink

    options = {"steps": 30, "lag": 1, "initial_state": MEMORY, "num_workers": 2}
    with (
        vecenv.Collector(walks(), policy, **options) as local,
        on_ray.Collector(walks(), policy, cpus_per_node=1, **options) as remote,
    ):
        assert len(remote.nodes) == 2
        assert_equal(remote.collect(0.0), local.collect(0.0))
        sent, send = [], NodeLink.send
        monkeypatch.setattr(
            NodeLink, "send", lambda k, *orders: sent.extend(orders) or send(k, *orders)
        )
        for scale in (1.0, 2.0, 3.0):
            assert_equal(remote.collect(scale), local.collect(scale))
        assert len(sent) == 3 * 2
        state = local.state_dict()
        expected = [local.collect(4.0) for _ in range(2)]
        remote.collect(9.0)
        remote.load_state_dict(state)
        for batch in expected:
            assert_equal(remote.collect(4.0), batch)
        with pytest.raises(TypeError, match=r"while the policy ran.* is on node"):
            remote.collect("no number"), remote.collect(0.0)


def test_the_policy_in_the_caller_gives_a_plain_loops_batches(on_ray, cluster):
    with on_ray.Collector(walks(), steer, 9, policy_in="caller", cpus_per_node=1) as collector:
        assert_equal(collector.collect(), Loop(walks(), steer, 9).collect())


def test_a_lost_worker_or_node_costs_one_marked_row(on_ray, cluster, tmp_path):
    (fuse := tmp_path / "fuse").touch()
    env_fns = walks(culprit=0, fault="kill", at=4, fuse=str(fuse))
    with on_ray.Collector(env_fns, steer, 8, cpus_per_node=1, on_failure="restart") as collector:
        first = collector.collect()
        os.kill(collector.nodes[1].pid, signal.SIGKILL)
        second = collector.collect()
    assert np.argwhere(first.restarted).tolist() == [[4, 0], [4, 1]]
    assert np.argwhere(second.restarted).tolist() == [[0, 2], [0, 3]]
    assert_same(second.obs[0], first.obs[-1])
    assert_consistent(first), assert_consistent(second)


def first_position(victims, env, seed):
    if seed in victims and victims[seed].exists():
        victims[seed].unlink()
        os.kill(os.getpid() if seed == 3 else os.getppid(), signal.SIGKILL)
        signal.pause()
    return env.reset(seed=seed)[0][0], os.getpid()


def test_map_uses_every_node_and_outlives_a_worker_and_a_node(on_ray, cluster, tmp_path):
    victims = {seed: tmp_path / str(seed) for seed in (3, 7)}
    for path in victims.values():
        path.touch()
    with on_ray.AsyncVectorEnv(walks(), cpus_per_node=1, on_failure="restart") as envs:
        pids = {worker.pid for worker in envs.workers}
        results = envs.map(partial(first_position, victims), range(12))
        assert sum(worker.restarts for worker in envs.workers) == 2
    assert {pid for _, pid in results[:2]} == pids
    assert [each for each, _ in results] == [np.random.default_rng(k).random() for k in range(12)]
