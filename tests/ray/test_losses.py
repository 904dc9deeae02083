"""Workers, actors and nodes that die."""

import os
import signal
from functools import partial

import numpy as np
import psutil
import pytest

import vecenv
from tests.support import leaks
from tests.support.compare import assert_same
from tests.support.envs import Echo, echoes

ONES = np.ones(4, int)


def belongings(node):
    """The processes of a node's actor, and the shared files that they use."""
    pids = [node.pid] + [child.pid for child in psutil.Process(node.pid).children(recursive=True)]
    files = leaks.shared_files(pids)
    assert len(pids) > 2 and files
    return pids, files


def are_gone(pids, files):
    return leaks.eventually(
        lambda: not any(map(leaks.is_running, pids)) and not any(map(os.path.exists, files)), 20
    )


def remove_second_node(cluster, envs):
    """Returns the entry of `envs.nodes` that was on it."""
    (victim,) = cluster.worker_nodes
    (node,) = (node for node in envs.nodes if node.node_id == victim.node_id)
    owned = belongings(node)
    cluster.remove_node(victim)
    assert are_gone(*owned)
    return node


def test_a_killed_actor_is_a_crash_and_leaves_no_process_or_file(ray, on_ray, cluster, tmp_path):
    with on_ray.AsyncVectorEnv(echoes(4), cpus_per_node=1) as envs:
        envs.reset()
        envs.set_attr("gate", str(tmp_path / "never"), 3)
        node = envs.nodes[1]
        owned = belongings(node)
        envs.step_async(ONES)
        ray.kill(node.actor)
        with pytest.raises(
            vecenv.WorkerCrashed, match="lost in step; it hosted envs 2-3"
        ) as caught:
            envs.step_wait(30)
        assert (caught.value.node, caught.value.lost_env_ids) == (node.node_id, (2, 3))
        with pytest.raises(vecenv.WorkerCrashed, match='on_failure="restart"'):
            envs.reset()
        assert are_gone(*owned)
    assert leaks.eventually(lambda: ray.available_resources() == ray.cluster_resources(), 20)


def test_a_lost_actor_gives_the_same_results_as_a_crashed_local_worker(on_ray, cluster, caplog):
    def run(envs, first_victim):
        envs.reset(seed=10)
        envs.set_attr("length", [9, 9, 2, 9])
        results = [envs.step(ONES), envs.step(2 * ONES)]  # Env 2 has just ended.
        results[-1][0][...] = -7
        for victim in (first_victim, lambda: envs.workers[1].pid):
            doomed = [victim(), envs.workers[1].pid]
            os.kill(doomed[0], signal.SIGKILL)
            assert are_gone(doomed, [])
            results += [envs.step(3 * ONES) for _ in range(3)]
            results.append((envs.get_attr("resets"), envs.get_attr("length")))
        with pytest.raises(vecenv.WorkerCrashed, match="Worker 1 has used up") as caught:
            for _ in range(2):  # A node's restarts are counted apart from its workers'.
                os.kill(doomed := envs.workers[1].pid, signal.SIGKILL)
                assert are_gone([doomed], [])
                envs.step(ONES)
        return results, caught.value

    options = {"num_workers": 2, "on_failure": "restart", "max_restarts": 2}
    with on_ray.AsyncVectorEnv(echoes(4), **options) as envs:
        found, error = run(envs, lambda: envs.nodes[1].pid)
        node = envs.nodes[1].node_id
    assert f"restart 2 of 2 on worker 1, node {node[:8]}" in caplog.text
    assert (error.worker, error.node) == (1, node)
    assert f"on node {node[:8]}" in str(error) and "envs 2-3" in str(error)
    with vecenv.AsyncVectorEnv(echoes(4), **options) as local:
        assert_same(found, run(local, lambda: local.workers[1].pid)[0])
    assert found[2][3].tolist() == [False, False, False, True]


def test_a_node_removed_mid_run_is_rebuilt_on_the_other(on_ray, cluster):
    with on_ray.Pool(echoes(4), 1, cpus_per_node=1, on_failure="restart") as pool:
        pool.async_reset(seed=0)
        seen = {env: [] for env in range(4)}

        def run(steps):
            goal = {env: len(results) + steps for env, results in seen.items()}
            while any(len(seen[env]) < goal[env] for env in seen):
                observations, _, _, truncated, info = pool.recv(60)
                (env,) = info["env_id"]
                seen[env].append((observations[0, 2], truncated[0], "restarted" in info))
                pool.send([1], [env])

        run(5)
        lost = remove_second_node(cluster, pool)
        run(5)
        assert {node.node_id for node in pool.nodes} == {cluster.head_node.node_id}
        first, second = (set(worker.cpus or ()) for worker in pool.workers)
        assert not first & second
        for worker in pool.workers:
            assert worker.restarts == (worker.env_ids == lost.env_ids)
    for env, results in seen.items():
        ordinary = [(step, False, False) for step in range(len(results))]
        if env in lost.env_ids:
            at = [truncated for _, truncated, _ in results].index(True)
            ordinary = [*ordinary[:at], (at - 1, True, True), *ordinary[: len(results) - at - 1]]
        assert results == ordinary


def test_a_rebuild_with_no_room_ends_in_an_error(on_ray, cluster):
    options = {"cpus_per_node": 2, "reserve_timeout": 3, "on_failure": "restart"}
    with on_ray.AsyncVectorEnv(echoes(2), **options) as envs:
        envs.reset()
        lost = remove_second_node(cluster, envs)
        with pytest.raises(vecenv.WorkerCrashed, match="could not be rebuilt") as caught:
            envs.step([1, 1])
    assert caught.value.node == lost.node_id


def test_a_factory_that_raises_is_named_by_its_global_index(on_ray, cluster):
    with pytest.raises(TypeError, match=r"env 2 in construction. Env 2 is on node \w+ at"):
        on_ray.Pool([Echo, Echo, partial(Echo, typo=1)], cpus_per_node=1)


def test_a_frozen_node_is_a_timeout(on_ray, cluster):
    with on_ray.AsyncVectorEnv(echoes(4), cpus_per_node=1, step_timeout=1) as envs:
        envs.reset()
        node = envs.nodes[0]
        owned = belongings(node)
        os.kill(node.pid, signal.SIGSTOP)
        with pytest.raises(vecenv.StepTimeout, match=r"was silent .* envs 0-1") as caught:
            envs.step(ONES)
    assert caught.value.node == node.node_id
    assert are_gone(*owned)
