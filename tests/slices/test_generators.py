"""An env that draws from a global generator gets what a process of its own would give it."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.fronts import finish, output_of, script, start
from tests.support.lockstep import MODES, quick, record

DRAWS = {
    "numpy": (lambda seed: np.random.seed(seed), lambda: np.random.normal()),
    "random": (lambda seed: random.seed(seed), lambda: random.gauss(0, 1) + random.random()),
    # As SciPy does, and as a name does that was imported before a fork.
    "round the functions": (np.random.seed, np.random.mtrand._rand.normal),
}


class Careless(gym.Env):
    """Draws at each step from step `quiet` on. `seeds` says where it seeds the generator."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, index, library, seeds=None, quiet=0):
        self.library, self.seeds, self.quiet, self.steps = library, seeds, quiet, 0
        if seeds == "construction":
            DRAWS[library][0](100 + index)

    def reset(self, *, seed=None, options=None):
        if self.seeds == "reset" and seed is not None:
            DRAWS[self.library][0](seed + 7)
        return np.zeros(1), {}

    def step(self, action):
        self.steps += 1
        value = self.draw() if self.steps > self.quiet else 0.0
        return np.array([value]), 0.0, value > 1, False, {}

    def draw(self):
        return DRAWS[self.library][1]()


def run(env_fns, make=vecenv.AsyncVectorEnv, **options):
    envs = make(env_fns, **options)
    try:
        return record(envs, 30)[0], envs.call("draw")
    finally:
        envs.close()


@pytest.mark.parametrize("library", ["numpy", "random"])
@pytest.mark.parametrize("seeds", ["reset", "construction"])
def test_an_env_that_seeds_a_global_generator_does_as_on_gymnasium(library, seeds):
    env_fns = [partial(Careless, index, library, seeds) for index in range(3)]
    expected = run(env_fns, gym.vector.AsyncVectorEnv, context="fork", shared_memory=False)
    assert_same(run(env_fns, **quick(1)), expected)


@pytest.mark.parametrize(
    ("library", "seeds", "quiet", "mode"),
    [
        ("numpy", None, 20, MODES[0]),
        ("random", None, 20, MODES[1]),
        ("round the functions", None, 0, MODES[2]),
        ("round the functions", "reset", 20, MODES[0]),
    ],
)
def test_results_do_not_depend_on_the_number_of_workers(library, seeds, quiet, mode):
    env_fns = [partial(Careless, index, library, seeds, quiet) for index in range(3)]
    shared, alone = (run(env_fns, autoreset_mode=mode, **quick(n)) for n in (1, 3))
    assert_same(shared, alone)
    assert len(set(shared[1])) == 3


@pytest.mark.parametrize("script_seed", [None, 0])
def test_a_seed_repeats_the_draws_and_without_one_all_envs_differ(script_seed):
    np.random.seed(script_seed)

    def draws(seed):
        envs.reset(seed=seed)
        return envs.step([0] * 4)[0].ravel().tolist()

    env_fns = [partial(Careless, 0, library) for library in ("numpy", "random") * 2]
    with vecenv.AsyncVectorEnv(env_fns, **quick(2)) as envs:
        unseeded, seeded = draws(None), draws(1)
        assert draws(1) == seeded != draws(2)
        assert len(set(unseeded)) == len(set(seeded)) == 4


def test_a_wrappers_draws_are_each_envs_own_on_the_batched_path_too():
    def make():
        def noisy(observation):
            observation = observation.copy()
            steps[0] += 1
            return observation + np.float32(np.random.rand() if steps[0] > 10 else 0)

        steps, env = [0], gym.make("CartPole-v1")
        return gym.wrappers.TransformObservation(env, noisy, env.observation_space)

    with (
        vecenv.AsyncVectorEnv([make] * 16, **quick(1)) as one,
        vecenv.AsyncVectorEnv([make] * 16, fast=False, **quick(2)) as two,
    ):
        assert_same(record(one, 20), record(two, 20))


def test_a_script_whose_envs_use_torchs_generator():
    code = """
        import gymnasium as gym, numpy as np, torch, vecenv

        class Noise(gym.Env):
            observation_space, action_space = gym.spaces.Box(0, 1), gym.spaces.Discrete(1)
            def reset(self, *, seed=None, options=None):
                torch.manual_seed(seed + 5)
                return torch.rand(1).numpy(), {}
            def step(self, action):
                return torch.rand(1).numpy(), 0, False, False, {}

        for envs in (
            gym.vector.AsyncVectorEnv([Noise] * 3, context="fork"),
            vecenv.AsyncVectorEnv([Noise] * 3, num_workers=1),
        ):
            envs.reset(seed=0)
            print(np.ravel([envs.step([0] * 3)[0] for _ in range(8)]).tolist())
            envs.close()
        """
    theirs, ours = output_of(script(code)).splitlines()
    assert ours == theirs


def test_a_late_first_draw_that_cannot_be_foreseen_gives_a_warning():
    code = """
        import time, gymnasium as gym, vecenv

        class Obscure(gym.Env):
            observation_space = action_space = gym.spaces.Discrete(1)
            def reset(self, *, seed=None, options=None):
                self.steps = 0
                return 0, {}
            def step(self, action):
                self.steps += 1
                draw = "__import__('numpy').random.mtrand._rand.normal()"
                return 0, eval(draw) if self.steps > 5 else 0.0, False, False, {}

        with vecenv.AsyncVectorEnv([Obscure] * 2, num_workers=1, context="fork") as envs:
            envs.reset(seed=0)
            for _ in range(9):
                envs.step([0, 0])
                time.sleep(0.03)
        """
    code, _, errors = finish(start(script(code)))
    assert code == 0 and errors.count("has begun to draw from the global generator") == 1
