"""`vecenv.ray.AsyncVectorEnv` on two nodes, beside Gymnasium's `SyncVectorEnv`."""

import multiprocessing
import os
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest

from tests.ray.envs import Motley
from tests.support.compare import assert_same
from tests.support.envs import Echo, echoes
from tests.support.lockstep import SAME_STEP, oracle, record
from vecenv.errors import RemoteTraceback

ONES = np.ones(5, int)


class TestEchoes:
    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, on_ray, cluster):
        class Local(Echo):  # These two exist nowhere that a node could import them from.
            def variable(self, name):
                return os.environ.get(name)

        gym.register("OnlyHere-v0", Local, disable_env_checker=True, order_enforce=False)
        env_fns = [partial(gym.make, "OnlyHere-v0", index=env, length=3) for env in range(5)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SET_AFTER_RAY_STARTED", "yes")
            with on_ray.AsyncVectorEnv(env_fns, cpus_per_node=1) as envs:
                del gym.registry["OnlyHere-v0"]
                yield envs

    @pytest.fixture
    def envs(self, shared):
        shared.reset()
        shared.set_attr("episode", -1)
        return shared

    def test_trajectories_equal_a_plain_loop(self, envs):
        found, episodes = record(envs, 20)
        with oracle(echoes(5, 3)) as sync:
            assert_same(found, record(sync, 20)[0])
        assert episodes

    def test_a_partial_reset_repeats_the_other_envs_on_both_nodes(self, envs):
        def run(envs):
            envs.reset(seed=0)
            envs.step(ONES)[0][...] = -7
            mask = np.array([0, 1, 0, 0, 0], bool)
            return envs.reset(seed=5, options={"reset_mask": mask}), envs.step([1, 2, 3, 4, 5])

        with oracle(echoes(5, 3)) as sync:
            assert_same(run(envs), run(sync))

    def test_each_node_has_an_actor_a_reservation_and_cores_of_its_own(self, envs, ray):
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        assert {node.node_id for node in envs.nodes} == alive
        assert [node.env_ids for node in envs.nodes] == [range(3), range(3, 5)]
        (group,) = (g for g in ray.util.placement_group_table().values() if g["state"] == "CREATED")
        assert list(group["bundles"].values()) == [{"CPU": 1}] * 2
        workers = [psutil.Process(worker.pid) for worker in envs.workers]
        assert [worker.ppid() for worker in workers] == [node.pid for node in envs.nodes]
        if all(worker.cpus for worker in envs.workers):  # Not with one core, or under a quota.
            assert not set(workers[0].cpu_affinity()) & set(workers[1].cpu_affinity())

    def test_a_step_is_one_message_for_each_node(self, envs, monkeypatch):
        from vecenv.ray.link import NodeLink

        sent, send = [], NodeLink.send

        def counting(link, *commands):
            sent.extend([link.index] * len(commands))
            send(link, *commands)

        monkeypatch.setattr(NodeLink, "send", counting)
        envs.step(ONES)
        assert sorted(sent) == [0, 1]

    def test_calls_reach_the_chosen_envs_in_the_order_asked(self, envs):
        assert envs.call("add", 1, times=2) == (2, 4, 6, 8, 10)
        assert envs.get_attr("index", [4, 0, 3]) == (4, 0, 3)
        assert envs.call("variable", "SET_AFTER_RAY_STARTED") == ("yes",) * 5
        with pytest.raises(AttributeError, match=r"env 4 in call") as caught:
            envs.get_attr("typo", 4)
        assert caught.value.node == envs.nodes[1].node_id

    def test_an_envs_exception_has_its_type_its_global_index_and_its_node(self, envs):
        with pytest.raises(ArithmeticError, match=r"Raised by env 4 in step") as caught:
            envs.step([1, 1, 1, 1, -1])
        node = envs.nodes[1].node_id
        assert (caught.value.env_id, caught.value.node) == (4, node)
        assert f"node {node[:8]} at 127.0.0.1" in str(caught.value)
        assert isinstance(caught.value.__cause__, RemoteTraceback)
        with pytest.raises(gym.error.ResetNeeded, match="env 4"):
            envs.step(ONES)
        envs.reset()
        assert envs.step(ONES)[1].tolist() == [1] * 5

    def test_a_refused_batch_steps_no_env_on_any_node(self, envs):
        with pytest.raises(ValueError, match="4 actions for 5 envs"):
            envs.step(ONES[:4])
        with pytest.raises(TypeError, match="cannot be pickled"):
            envs.step([1, 1, 1, 1, threading.Lock()])
        assert envs.get_attr("steps") == (0,) * 5

    def test_a_reset_after_a_timeout_never_returns_the_stale_step(self, envs, tmp_path):
        envs.set_attr("gate", str(tmp_path / "open"), 3)
        envs.step_async(ONES)
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.1)
        envs.reset_async()
        (tmp_path / "open").touch()
        assert envs.reset_wait()[0].tolist() == [[env, 0, 0, -1] for env in range(5)]
        envs.set_attr("gate", None)

    def test_stats_cover_the_envs_of_all_nodes(self, envs):
        before = envs.stats().resets
        envs.reset(options={"reset_mask": np.array([1, 0, 0, 0, 1], bool)})
        stats = envs.stats()
        assert (stats.resets - before).tolist() == [1, 0, 0, 0, 1]
        assert [w.env_ids for w in stats.workers] == [range(3), range(3, 5)]


class TestMotley:
    env_fns = tuple(partial(Motley, env) for env in range(6))

    @pytest.fixture(scope="class")
    @classmethod
    def envs(cls, on_ray, cluster):
        with on_ray.AsyncVectorEnv(cls.env_fns, autoreset_mode=SAME_STEP, num_workers=3) as envs:
            yield envs

    def test_nested_spaces_mixed_infos_and_final_steps_equal_a_plain_loop(self, envs):
        found, episodes = record(envs, 40)
        with oracle(self.env_fns, SAME_STEP) as sync:
            assert_same(found, record(sync, 40)[0])
        assert episodes and len(envs.workers) == 3

    def test_actions_and_options_arrive_as_given(self, envs):
        def run(envs):
            doubles = {"force": np.full((6, 2), 0.1), "gear": [0, 1, 2, 0, 1, 2]}
            mixed = {"force": [[0.5, 1]] * 6, "gear": [0, 1.0, True, np.int8(1), 2, 0]}
            first = envs.reset(seed=1, options={"note": "hello"})
            return first, [envs.step(actions) for actions in [doubles, mixed] * 6]

        with oracle(self.env_fns, SAME_STEP) as sync:
            assert_same(run(envs), run(sync))

    def test_every_array_is_writable(self, envs):
        def arrays(value):
            if isinstance(value, np.ndarray):
                yield value
                value = value.tolist() if value.dtype == object else ()
            if isinstance(value, dict | tuple | list):
                for part in value.values() if isinstance(value, dict) else value:
                    yield from arrays(part)

        assert {array.flags.writeable for array in arrays(record(envs, 10)[0])} == {True}
