"""Checkpoints of the vector wrappers round the envs."""

import collections
import copy
import pickle
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector as wrappers

import vecenv
from tests.support.compare import assert_same
from tests.support.resuming import vector

PENDULUM = partial(gym.make, "Pendulum-v1", max_episode_steps=7)


def play(envs, steps):
    results = [copy.deepcopy(envs.step(envs.action_space.sample())) for _ in range(steps)]
    return [result[:-1] for result in results]  # The infos have wall-clock times.


def assert_stack_resumes(build, returns_observations=True):
    envs, resumed = build(), build()
    try:
        envs.action_space.seed(0)
        envs.reset()
        latest = play(envs, 10)[-1][0]
        state = pickle.loads(pickle.dumps(vecenv.state_dict(envs)))
        expected = play(envs, 12)
        for each in (resumed, envs):
            found = vecenv.load_state_dict(each, state)
            assert_same(found, latest if returns_observations else None)
            assert_same(play(each, 12), expected)
    finally:
        envs.close(), resumed.close()


class Bonus(gym.vector.VectorWrapper):
    """Has a generator, a count, a list and a closure over itself."""

    def __init__(self, env, log=None):
        super().__init__(env)
        self.rng, self.steps, self.log = np.random.default_rng(), 0, [] if log is None else log
        self.size = lambda: self.steps * self.rng.random()

    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        self.steps += 1
        self.log.append(self.steps)
        return 2 * observations, rewards + self.size(), *rest


class Smoothed(gym.vector.VectorObservationWrapper):
    mean = 0

    def observations(self, observations):
        self.mean = 0.5 * self.mean + 0.5 * observations
        return self.mean


class Summed(gym.vector.VectorObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.frames = collections.deque(maxlen=3)

    def observations(self, observations):
        self.frames.append(observations)
        return sum(self.frames)


@pytest.mark.parametrize("workers", [0, 2])
def test_gymnasiums_wrappers_and_a_users_own_resume(workers):
    def build():
        envs = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(vector(PENDULUM, 3, workers)))
        envs = Bonus(wrappers.NormalizeReward(wrappers.NormalizeObservation(envs)))
        envs = wrappers.TransformObservation(Smoothed(envs), lambda each: each.clip(-1, 1))
        return wrappers.DictInfoToList(envs)

    assert_stack_resumes(build)


def test_observations_that_cannot_be_worked_out_are_not_guessed(caplog):
    assert_stack_resumes(lambda: Summed(vector(PENDULUM)), returns_observations=False)
    assert "Summed" in caplog.text and "latest_observations" in caplog.text

    class Telling(Summed):
        def latest_observations(self, _):
            return sum(self.frames)

    assert_stack_resumes(lambda: Telling(vector(PENDULUM)))


def test_the_legacy_wrapper_resumes_under_and_over_others():
    def build():
        envs = wrappers.NormalizeReward(vector(PENDULUM, autoreset_mode="SameStep"))
        return Bonus(vecenv.wrappers.LegacyAutoreset(envs))

    assert_stack_resumes(build)


def sb3_stack(monitor=None, **normalize):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    from vecenv.sb3 import SubprocVecEnv

    envs = vec_env.VecMonitor(SubprocVecEnv([PENDULUM] * 2, num_workers=0), monitor)
    return vec_env.VecCheckNan(vec_env.VecFrameStack(vec_env.VecNormalize(envs, **normalize), 3))


def play_sb3(envs, steps):
    actions = (np.stack([envs.action_space.sample()] * 2) for _ in range(steps))
    return [copy.deepcopy(envs.step(each)[:3]) for each in actions]


def test_sb3s_wrappers_resume_and_keep_the_new_runs_log_and_shared_statistics(tmp_path):
    envs, resumed, other = sb3_stack("old"), sb3_stack("new"), sb3_stack(gamma=0.5)
    envs.reset()
    latest, state = play_sb3(envs, 10)[-1][0], vecenv.state_dict(envs)
    expected, for_evaluation = play_sb3(envs, 12), resumed.obs_rms
    assert_same(vecenv.load_state_dict(resumed, state), latest)
    assert_same(play_sb3(resumed, 12), expected)
    assert_same(vars(for_evaluation), vars(envs.obs_rms))
    with pytest.raises(vecenv.VecEnvError, match=r"VecNormalize\(gamma=0.5\)"):
        vecenv.load_state_dict(other, state)
    for each in (envs, resumed, other):
        each.close()
    lines = [
        len((tmp_path / f"{run}.monitor.csv").read_text().split("\n")) for run in ("old", "new")
    ]
    assert lines == [3 + 6, 3 + 4]


def test_no_wrapper_passes_state_dict_on_to_the_envs_in_it():
    class Forwarding(Bonus):
        def __getattr__(self, name):
            return getattr(self.env, name)

    for envs in (sb3_stack(), Forwarding(vector(PENDULUM))):
        for name in ("state_dict", "load_state_dict"):
            with pytest.raises(AttributeError, match=r"vecenv\.state_dict"):
                getattr(envs, name)
        with pytest.raises(AttributeError, match=r"unwrapped\.set_state"):
            envs.set_state(envs.get_state(0))
        envs.close()


def test_what_a_wrapper_shares_with_the_script_stays_shared():
    with vector(PENDULUM) as bare:
        saved, log = Bonus(bare), []
        saved.reset()
        play(saved, 2)
        vecenv.load_state_dict(resumed := Bonus(bare, log), vecenv.state_dict(saved))
        play(resumed, 1)
        assert log == [1, 2, 3]


def test_a_wrapper_that_cannot_be_saved_is_named_and_may_save_itself():
    class Locked(Bonus):
        def __init__(self, env):
            super().__init__(env)
            self.lock = threading.Lock()

    class Saving(Locked):
        def state_dict(self):
            return self.steps, self.rng.bit_generator.state

        def load_state_dict(self, state):
            self.steps, self.rng.bit_generator.state = state

    with vector(PENDULUM) as envs, pytest.raises(vecenv.VecEnvError, match=r"Locked\.lock"):
        vecenv.state_dict(Locked(envs))
    assert_stack_resumes(lambda: Saving(vector(PENDULUM)))


def test_a_checkpoint_of_another_stack_changes_nothing():
    with vector(PENDULUM) as bare, vector(PENDULUM, 3) as more:
        envs = wrappers.NormalizeReward(bare)
        envs.reset(seed=0)
        others = {
            "no wrapper": bare,
            "Bonus": Bonus(envs),
            "gamma=0.5": wrappers.NormalizeReward(bare, gamma=0.5),
            "number of envs": wrappers.NormalizeReward(more),
        }
        states = {problem: vecenv.state_dict(each) for problem, each in others.items()}
        play(envs, 3)
        before = vecenv.state_dict(envs)
        for problem, state in states.items():
            with pytest.raises(vecenv.VecEnvError, match=problem):
                vecenv.load_state_dict(envs, state)
        with pytest.raises(vecenv.VecEnvError, match=r"NormalizeReward.*vecenv\.load_state_dict"):
            bare.load_state_dict(before)
        found = play(envs, 9)
        vecenv.load_state_dict(envs, before)
        assert_same(found, play(envs, 9))


def test_envs_that_are_not_vecenvs_are_refused():
    with pytest.raises(TypeError, match="num_workers=0"):
        vecenv.state_dict(wrappers.NormalizeReward(gym.vector.SyncVectorEnv([PENDULUM])))


def test_a_wrapper_that_learns_and_draws_from_global_generators_resumes():
    torch = pytest.importorskip("torch")

    class Curious(gym.vector.VectorWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.net = torch.nn.Linear(3, 2)
            self.optimizer = torch.optim.SGD(self.net.parameters(), 0.001, momentum=0.9)

        def step(self, actions):
            observations, rewards, *rest = self.env.step(actions)
            errors = self.net(torch.as_tensor(observations)).square().sum(1)
            self.optimizer.zero_grad(), errors.sum().backward(), self.optimizer.step()
            return observations, rewards + errors.detach().numpy() + np.random.rand(), *rest

    assert_stack_resumes(lambda: Curious(vector(PENDULUM)))
