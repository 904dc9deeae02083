"""The dm_control core against `dm_control.suite` itself, and against the env's own steps."""

import importlib.util
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w

import vecenv
from tests.slices.batched.twins import twins
from tests.support.compare import assert_same
from tests.support.lockstep import MODES, NEXT_STEP, SAME_STEP, record
from vecenv.cli import main
from vecenv.envs import DMControlEnv

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("dm_control"), reason="no dm_control"),
    pytest.mark.usefixtures("few_envs_are_batched"),
]

TASKS = {
    "cheetah": "run",
    "walker": "stand walk run",
    "cartpole": "balance balance_sparse swingup swingup_sparse two_poles three_poles",
    "finger": "spin turn_easy turn_hard",
    "reacher": "easy hard",
    "ball_in_cup": "catch",
    "hopper": "stand hop",
    "acrobot": "swingup swingup_sparse",
    "pendulum": "swingup",
    "point_mass": "easy hard",
}
SLOW = {"run", "balance", "swingup_sparse", "two_poles", "turn_easy", "hard"}  # Like another task.
CASES = [
    pytest.param(domain, task, steps, marks=[pytest.mark.slow] * (steps > 70))
    for domain, tasks in TASKS.items()
    for task in tasks.split()
    for steps in (70, 5000)
    if steps > 70 or task not in SLOW or tasks == task
]

reacher = partial(DMControlEnv, "reacher", "easy", max_episode_steps=6)


def shake(env, seed):
    """Sets up states that random actions seldom reach: upright, fast, or on the target."""
    physics, rng = env.physics, np.random.default_rng(seed)
    data = physics.data
    data.qpos[:] = rng.normal(size=data.qpos.shape) * rng.choice([0.01, 0.1, 1.5])
    data.qvel[:] = rng.normal(size=data.qvel.shape) * rng.choice([0.1, 3, 20])
    if hasattr(physics, "in_target") and seed % 2:
        data.qpos[2:] = data.qpos[:2] + np.array([0, 0.35])
    if hasattr(physics, "finger_to_target"):
        physics.named.model.geom_size["target", 0] = rng.uniform(0, 0.4)
    physics.forward()


@pytest.mark.parametrize(("domain", "task", "steps"), CASES)
def test_episodes_equal_the_suites(domain, task, steps, fallbacks):
    factory = partial(DMControlEnv, domain, task, max_episode_steps=60)
    with vecenv.AsyncVectorEnv([factory] * 2, num_workers=0) as envs:
        from dm_control import suite

        oracles = [suite.load(domain, task, task_kwargs={"random": seed}) for seed in (3, 4)]
        envs.reset(seed=3), [oracle.reset() for oracle in oracles]
        rng, seen = np.random.default_rng(0), set()
        for step in range(steps):
            for env, oracle in enumerate(oracles) if step % 4 == 3 else ():
                seed = int(rng.integers(2**32))
                envs.apply(shake, seed, env_id=[env]), shake(oracle, seed)
            actions = rng.uniform(-1.2, 1.2, envs.action_space.shape).astype("fd"[step % 2])
            observations, rewards, terminated, truncated, _ = envs.step(actions)
            for env, oracle in enumerate(oracles):
                expected = oracle.reset() if step % 61 == 60 else oracle.step(actions[env])
                assert [*observations] == [*expected.observation]
                for key, value in expected.observation.items():
                    assert observations[key][env].tobytes() == value.tobytes()
                assert rewards[env].hex() == float(expected.reward or 0).hex()
                assert (terminated[env], truncated[env]) == (False, step % 61 == 59)
            seen.update(rewards.tolist())
        assert (envs.stats().workers[0].kind, fallbacks) == ("dm_control", [])
        assert len(seen) > 1


@pytest.mark.slow
def test_squares_are_rounded_as_the_suite_rounds_them():
    # `x ** 2` and `x * x` differ for one number in a thousand, so this takes many.
    with twins(partial(DMControlEnv, "cartpole", "swingup"), 6) as pair:
        pair.play(2000)


@pytest.mark.parametrize(
    ("wrap", "mode"),
    [
        *((lambda env: env, mode) for mode in MODES),
        (lambda env: w.NormalizeObservation(w.FlattenObservation(w.ClipAction(env))), NEXT_STEP),
        (lambda env: w.RecordEpisodeStatistics(w.FrameStackObservation(env, 2)), SAME_STEP),
        (lambda env: w.TransformObservation(env, lambda parts: {**parts}, None), SAME_STEP),
    ],
)
def test_wrappers_and_autoreset_modes(wrap, mode):
    factory = partial(DMControlEnv, "finger", "turn_easy", frame_skip=3, max_episode_steps=6)
    with twins(lambda: wrap(factory()), 2, mode) as pair:
        pair.play(15)
        pair.play(2, list)
        pair.assert_same_objects()
        assert (pair.kind, pair.ends) == ("dm_control", 4)


def test_flattening_takes_the_whole_batch(fallbacks):
    with twins(lambda: w.FlattenObservation(DMControlEnv("walker", "walk")), 2) as pair:
        pair.play(5)
        assert (pair.kind, fallbacks) == ("dm_control", [])


@pytest.mark.filterwarnings("ignore:.*restart")
def test_an_invalid_state_fails_its_env_alone():
    with vecenv.AsyncVectorEnv([reacher] * 3, num_workers=0) as envs:
        from dm_control.rl.control import PhysicsError

        record(envs, 3)
        with pytest.raises(PhysicsError, match=r"(?s)mjWARN_BADCTRL") as raised:
            envs.step(np.array([[0, 0], [np.nan, 0], [0, 0]]))
        assert "env 1" in str(raised.value)
        assert envs.get_attr("_elapsed") == (4, 3, 4)


@pytest.mark.parametrize(("name", "value"), [("_limit", None), ("_move_speed", -1)])
def test_a_senseless_setting_is_the_envs_error(name, value):
    with vecenv.AsyncVectorEnv([partial(DMControlEnv, "walker", "run")], num_workers=0) as envs:
        record(envs, 2)
        envs.apply(lambda env: setattr(env if name == "_limit" else env.task, name, value))
        with pytest.raises((TypeError, ValueError), match="env 0"):
            envs.step(envs.action_space.sample())


def _faster(env):
    env.task._move_speed += 1


def _unsplit(env):
    env.physics.legacy_step = False


def _runge_kutta(env):
    env.physics.model.opt.integrator = 1


def _no_reward(env):
    env.task.get_reward = lambda physics: 0.0


def _reloaded(env):
    env.physics._reload_from_data(env.physics.data.copy())


class Meddling(gym.ActionWrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def action(self, action):
        if self.unwrapped._elapsed == 3 and action[0] > 0:
            self.change(self.unwrapped)
        return action


@pytest.mark.parametrize("change", [_faster, _unsplit, _runge_kutta, _no_reward, _reloaded])
def test_a_change_to_the_task_or_the_physics_counts(change):
    walker = partial(DMControlEnv, "walker", "walk", frame_skip=2)
    with twins(lambda: Meddling(walker(), change), 2) as pair:
        pair.play(3)
        pair.step(np.array([[-0.5] * 6, [0.5] * 6]))
        pair.play(3)
    with twins(walker, 2) as pair:
        pair.play(3)
        pair.ours.apply(change), [change(theirs) for _, theirs in pair.pairs]
        pair.play(3)


def test_other_domains_and_other_code_take_the_plain_path():
    with twins(partial(DMControlEnv, "lqr", "lqr_2_1"), 2) as pair:
        assert pair.reason == "dm_control.suite.lqr.LQRLevel has no batched form"
    with twins([reacher, partial(DMControlEnv, "reacher", "hard")]) as pair:
        assert "settings that differ" in pair.reason
    with twins(reacher, 2) as pair, mock.patch("dm_control.utils.rewards.tolerance", lambda *_: 7):
        pair.assert_same_objects()
        assert pair.step(pair.actions())[1].tolist() == [7, 7]
        assert "Reacher has other code than its batched form matches" in pair.reason


def test_a_checkpoint_resumes_exactly():
    with (
        vecenv.AsyncVectorEnv([reacher] * 2, num_workers=0) as envs,
        vecenv.AsyncVectorEnv([reacher] * 2, num_workers=0) as resumed,
    ):
        record(envs, 9)
        resumed.load_state_dict(envs.state_dict())
        for actions in np.random.default_rng(0).uniform(-1, 1, (15, 2, 2)):
            assert_same(resumed.step(actions), envs.step(actions))
        assert resumed.stats().workers[0].kind == "dm_control"


def _report(env):
    raise KeyError(env.physics.get_state().tolist())


def test_a_recording_replays_a_later_episode(tmp_path, capfd):
    def factory():
        return Meddling(reacher(), _report)

    options = {"num_workers": 1, "context": "fork", "record_dir": tmp_path}
    with vecenv.AsyncVectorEnv([factory] * 2, **options) as envs:
        envs.reset(seed=0)
        for _ in range(10):
            envs.step(np.full((2, 2), -0.5))
        assert envs.stats().workers[0].kind == "dm_control"
        state = envs.apply(lambda env: env.unwrapped.physics.get_state().tolist())[1]
        with pytest.raises(KeyError):
            envs.step(np.array([[-0.5, 0], [0.5, 0]]))
    capfd.readouterr()
    assert main(["replay", str(*tmp_path.glob("*.vecenv"))]) == 1
    printed = "".join(capfd.readouterr())
    assert "raised in step 4" in printed and printed.count(str(state)) >= 2
