import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import IN_PROCESS
from tests.envs.oracle import real_envpool

jax = pytest.importorskip("jax")
jnp = jax.numpy


def assert_equal_trees(found, expected, values=True):
    (ours, structure), (theirs, their_structure) = map(jax.tree.flatten, (found, expected))
    assert str(structure).lower() == str(their_structure).lower()
    for leaf, their_leaf in zip(ours, map(jnp.asarray, theirs), strict=True):
        assert (leaf.shape, leaf.dtype) == (their_leaf.shape, their_leaf.dtype)
        if values:
            np.testing.assert_array_equal(leaf, their_leaf)


def scanned(envs, actions):
    handle, _, _, step = envs.xla()
    envs.reset()
    return jax.jit(lambda handle: jax.lax.scan(step, handle, actions))(handle)


@pytest.mark.parametrize("make", ["make_gym", pytest.param("make_dm", marks=pytest.mark.slow)])
def test_a_scan_of_atari_equals_envpools(make):
    options = {"num_envs": 2, "noop_max": 1, "max_episode_steps": 12}
    actions = np.random.default_rng(0).integers(4, size=(30, 2), dtype=np.int32)
    expected = scanned(real_envpool(make, "Breakout-v5", **options), actions)
    with getattr(envpool, make)("Breakout-v5", **options) as envs:
        found = scanned(envs, actions)
    assert_equal_trees(found[0], expected[0], values=False)
    assert_equal_trees(found[1], expected[1])


@pytest.mark.parametrize(
    ("task_id", "options"), [("Hopper-v5", {}), ("CartPole-v1", {"legacy_api": True})]
)
def test_a_scan_equals_a_loop_to_jaxs_precision(task_id, options):
    options = {"num_envs": 2, "max_episode_steps": 4, **options, **IN_PROCESS}
    with envpool.make_gym(task_id, **options) as envs, envpool.make_gym(task_id, **options) as twin:
        actions = np.ones((9, 2, *envs.action_space.shape), np.float32)
        twin.reset()
        expected = jax.tree.map(lambda *steps: np.stack(steps), *map(twin.step, actions))
        assert_equal_trees(scanned(envs, actions)[1], expected)


def test_asynchronous_sends_and_recvs_keep_their_order_even_if_the_handle_is_dropped():
    with envpool.make_gym("CartPole-v1", num_envs=4, batch_size=2, ordered=True) as envs:
        handle, recv, send, _ = envs.xla()

        def turn(_, __):
            info = recv(handle)[1][4]
            send(handle, {"action": jnp.zeros(2, int), "env_id": info["env_id"]})
            return None, info["env_id"]

        envs.async_reset()
        rollout = jax.jit(lambda: jax.lax.scan(turn, None, length=3)[1])
        first, second = rollout(), rollout()
        assert envs.recv()[4]["elapsed_step"].tolist() == [3, 3]
        assert np.concatenate([first, second]).tolist() == [[0, 1], [2, 3]] * 3


def test_an_id_that_envpool_lacks_gives_only_the_infos_that_all_tasks_have():
    with envpool.make_gym("gymnasium:FrozenLake-v1", is_slippery=False, **IN_PROCESS) as envs:
        observations, *_, info = scanned(envs, np.full((2, 1), 2))[1]
    assert observations.tolist() == [[1], [2]]
    assert sorted(info) == ["elapsed_step", "env_id", "players"]


def test_a_batch_of_another_size_is_refused_while_tracing():
    with envpool.make_gym("CartPole-v1", num_envs=3, batch_size=2, **IN_PROCESS) as envs:
        handle, _, send, step = envs.xla()
        with pytest.raises(ValueError, match=r"shape \(2,\); found \(3,\)"):
            jax.jit(step)(handle, jnp.zeros(3, int))
        with pytest.raises(ValueError, match="env_id must name the batch's 2 envs"):
            jax.jit(send)(handle, jnp.zeros(2, int))


def test_an_envs_error_comes_through_and_the_pool_goes_on():
    with envpool.make_gym("CartPole-v1", **IN_PROCESS) as envs:
        handle, _, _, step = envs.xla()
        envs.reset()
        with pytest.raises(Exception, match="invalid"):
            jax.block_until_ready(jax.jit(step)(handle, jnp.array([6])))
        envs.reset()
        assert envs.step([0])[4]["elapsed_step"].tolist() == [1]
