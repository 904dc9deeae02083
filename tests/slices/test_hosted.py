"""A Gymnasium VectorEnv as a worker's slice, against the same VectorEnvs run directly."""

import ctypes
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs.oracle import real_envpool
from tests.support.compare import assert_same

HOSTED = "vector_entry_point"
FORKED = {"num_workers": 2, "context": "fork"}


class Walk(gym.Env):
    """Nested spaces, and infos that are sparse and nested. Actions 7 and 8 are faults."""

    observation_space = spaces.Dict(at=spaces.Box(-99, 99, (2,)), name=spaces.Text(8))
    action_space = spaces.Dict(move=spaces.Discrete(9))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.np_random.random(2, np.float32)
        return self.observe(), {"fresh": True}

    def step(self, action):
        if action["move"] == 7:
            raise KeyError("no such move")
        if action["move"] == 8:
            ctypes.string_at(0)
        self.at = self.at + np.float32(action["move"])
        info = {"far": {"x": float(self.at[0])}} if self.at[0] > 3 else {}
        return self.observe(), float(self.at[1]), bool(self.at[0] > 9), False, info

    def observe(self):
        return {"at": self.at, "name": f"at{int(self.at[0])}"}

    def render(self):
        return np.full((2, 2, 3), self.at[0], np.uint8)


def walks(num_envs, mode="NextStep"):
    return gym.vector.SyncVectorEnv([Walk] * num_envs, autoreset_mode=mode)


def hosted_walks(mode="NextStep", **options):
    return vecenv.make_vec(
        walks, 5, HOSTED, {"autoreset_mode": mode}, mode=mode, **FORKED, **options
    )


def moves(*values):
    return {"move": np.array(values)}


@pytest.mark.parametrize("num_workers", [0, 1, 3])
def test_each_share_equals_the_entry_point_run_alone(num_workers):
    with vecenv.make_vec("CartPole-v1", 100, HOSTED, num_workers=num_workers) as envs:
        assert [worker.kind for worker in envs.workers] == ["hosted"] * num_workers
        shares = [worker.env_ids for worker in envs.workers] or [range(100)]
        alone = [(share, gym.make_vec("CartPole-v1", len(share), HOSTED)) for share in shares]
        expected = np.concatenate([own.reset(seed=5 + share[0])[0] for share, own in alone])
        assert_same(envs.reset(seed=5), (expected, {}))
        envs.action_space.seed(0)
        for _ in range(100):
            actions = envs.action_space.sample()
            parts = [own.step(actions[share])[:4] for share, own in alone]
            observations, rewards, *flags = map(np.concatenate, zip(*parts, strict=True))
            assert_same(envs.step(actions), (observations, rewards.astype(float), *flags, {}))
        with vecenv.make_vec(envs.spec) as again:
            assert_same(again.reset(seed=5)[0], expected)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_users_own_factory_with_nested_spaces_and_sparse_infos(mode):
    rng, whole = np.random.default_rng(0), walks(5, mode)
    with hosted_walks(mode) as envs:
        assert_same(envs.reset(seed=1), whole.reset(seed=1))
        for _ in range(30):
            actions = moves(*rng.integers(4, size=5))
            assert_same(envs.step(actions), whole.step(actions))
        assert_same(envs.render(), whole.render())


def test_ales_own_vector_env_keeps_its_pixels_and_infos():
    kwargs = {"noop_max": 0, "repeat_action_probability": 0.0, "num_threads": 1}
    alone = gym.make_vec("ale_py:ALE/Pong-v5", 2, HOSTED, **kwargs)
    with vecenv.make_vec("ale_py:ALE/Pong-v5", 2, HOSTED, num_workers=1, **kwargs) as envs:
        assert_same(envs.reset(seed=0)[0], alone.reset(seed=0)[0])
        for step in range(30):
            actions = np.array([step % 6, 2])
            found, expected = envs.step(actions), alone.step(actions)
            assert_same(found[0], expected[0])
            assert_same({key: found[4][key] for key in expected[4]}, expected[4])
    alone.close()


@pytest.mark.needs("envpool")
def test_a_hosted_envpool_numbers_its_rows_through_all_shares():
    def pool(num_envs):
        return real_envpool("make_gym", "CartPole-v1", num_envs=num_envs, num_threads=1)

    pytest.importorskip("envpool")
    with vecenv.make_vec(pool, 5, HOSTED, **FORKED) as envs:
        for info in envs.reset()[1], envs.step(np.zeros(5, int))[4]:
            assert info["env_id"].tolist() == info["players"]["env_id"].tolist() == [*range(5)]


def test_what_it_cannot_honour_is_refused_and_changes_nothing():
    whole = walks(5)
    with hosted_walks() as envs:
        envs.reset(seed=1), whole.reset(seed=1)
        for refused in (
            lambda: envs.reset(options={"reset_mask": np.arange(5) < 2}),
            lambda: envs.reset(seed=[1, 1, 1, 1, 1]),
            lambda: envs.call("observe"),
            lambda: envs.get_attr("at", 0),
            lambda: envs.set_attr("at", 0),
        ):
            with pytest.raises(ValueError, match="only as a whole"):
                refused()
        assert_same(envs.step(moves(1, 2, 3, 0, 1)), whole.step(moves(1, 2, 3, 0, 1)))


@pytest.mark.parametrize(
    ("env_id", "kwargs", "error", "message"),
    [
        ("CartPole-v1", {"vector_kwargs": {"autoreset_mode": "SameStep"}}, ValueError, "mode"),
        ("CartPole-v1", {"record_dir": "recordings"}, ValueError, "record_dir"),
        ("CartPole-v1", {"wrappers": [gym.Wrapper]}, gym.error.Error, "wrappers"),
        ("Pendulum-v1", {}, gym.error.Error, "no vector entry point"),
        (lambda num_envs: walks(1), {}, TypeError, "VectorEnv of 2 envs"),
    ],
)
def test_a_bad_construction_is_refused(env_id, kwargs, error, message):
    with pytest.raises(error, match=message):
        vecenv.make_vec(env_id, 4, HOSTED, **kwargs, **FORKED)


def test_a_batch_of_the_wrong_shape_is_an_error():
    def one_short(num_envs):
        envs = gym.make_vec("CartPole-v1", num_envs, HOSTED)
        envs.reset = functools.partial(lambda **_: (np.zeros((1, 4), np.float32), {}))
        return envs

    with (
        vecenv.make_vec(one_short, 6, HOSTED, **FORKED) as envs,
        pytest.raises(vecenv.VecEnvError, match=r"shape \(3, 4\)"),
    ):
        envs.reset()


def test_a_crash_is_contained():
    with hosted_walks() as envs:
        envs.reset(seed=0)
        with pytest.raises(vecenv.WorkerCrashed, match=r"SyncVectorEnv.*SIGSEGV in step"):
            envs.step(moves(0, 0, 0, 0, 8))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("fault", [7, 8])
def test_a_restart_truncates_that_share_only(mode, fault):
    whole = walks(3, mode)
    with hosted_walks(mode, on_failure="restart") as envs:
        last, _ = envs.reset(seed=0)
        whole.reset(seed=0)
        observations, rewards, _, truncated, info = envs.step(moves(1, 1, 1, 1, fault))
        assert truncated.tolist() == info["restarted"].tolist() == [False] * 3 + [True] * 2
        assert rewards[3:].tolist() == [0, 0]
        ending = info["final_obs"][4]["at"] if mode == "SameStep" else observations["at"][4]
        assert_same(ending, last["at"][4])
        assert_same(observations["at"][:3], whole.step(moves(1, 1, 1))[0]["at"])
        observations, _, _, truncated, _ = envs.step(moves(1, 1, 1, 1, 1))
        assert not truncated.any()
        assert observations["at"][3:].astype(int).tolist() == [[mode == "SameStep"] * 2] * 2
