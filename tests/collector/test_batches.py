"""Batches equal those of a plain loop, to the bit."""

import random
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import vecenv
from tests.collector.oracle import MEMORY, Loop, Walk, assert_equal, remember, steer, walks
from tests.support.compare import assert_same
from tests.support.fronts import output_of, script

WAYS = {
    "in process": {"num_workers": 0},
    "uneven slices": {"num_workers": 2},
    "spare workers": {"num_workers": 7},
    "caller": {"num_workers": 2, "policy_in": "caller"},
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def cartpoles(count):
    return [partial(gym.make, "CartPole-v1")] * count


def balance(params, obs):
    return (obs[:, 2] + params["gain"] * obs[:, 3] > params["bias"][0][0]).astype(int), {}


@each_way
@pytest.mark.parametrize("lag", [0, 1])
def test_batches_equal_a_plain_loops_and_are_the_callers_to_keep(way, lag):
    loop = Loop(walks(5), steer, 11, seed=3)
    with vecenv.Collector(walks(5), steer, 11, seed=3, lag=lag, **way) as collector:
        batches = [collector.collect(1.0 + call) for call in range(4)]
    versions = [0, 0, 1, 2] if lag else [0, 1, 2, 3]
    assert [batch.version for batch in batches] == versions
    for batch, version in zip(batches, versions, strict=True):
        assert_equal(batch, loop.collect(1.0 + version))
        assert not batch.restarted.any()
        assert {info["dtype"] for info in batch.episodes.infos} == {"float64"}


@pytest.mark.parametrize("way", [*WAYS.values(), {"num_workers": 1, "context": "spawn"}], ids=str)
def test_a_batched_stack_stays_batched_and_params_are_copied_at_the_call(way):
    count = 16 if way["num_workers"] < 7 else 3
    loop, params = Loop(cartpoles(count), balance, 40), {"gain": 0.0, "bias": [np.zeros(1)]}
    expected = [loop.collect(params), loop.collect(params)]
    with vecenv.Collector(cartpoles(count), balance, 40, lag=1, **way) as collector:
        assert_equal(collector.collect(params), expected[0])
        params["bias"][0] += 1
        assert_equal(collector.collect(params), expected[1])
        assert count < 16 or {worker.kind for worker in collector.stats().workers} == {"classic"}


@each_way
def test_a_nested_recurrent_state_is_restored_at_each_episodes_start(way):
    loop = Loop(walks(), remember, 7, initial_state=MEMORY)
    with vecenv.Collector(walks(), remember, 7, initial_state=MEMORY, **way) as collector:
        for _ in range(3):
            assert_equal(collector.collect(), loop.collect())


class Nested(gym.Env):
    observation_space = spaces.Dict(
        a=spaces.Tuple([spaces.Discrete(99), spaces.Box(-9, 9, (2, 2))]), b=spaces.MultiBinary(2)
    )
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(push=spaces.Box(-1, 1, (2,)))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return {"a": (0, self.np_random.random((2, 2), np.float32)), "b": np.ones(2, np.int8)}, {}

    def step(self, action):
        self.count += 1 + int(action[0])
        grid = self.np_random.random((2, 2)) * action[1]["push"]  # Not of the space's dtype.
        observation = {"b": np.zeros(2, np.int8), "a": (self.count, grid)}
        return observation, float(grid.sum()), self.count > 6, False, {}


@each_way
def test_nested_observations_and_actions_keep_their_nesting_and_dtypes(way):
    def policy(params, obs):
        count, grid = obs["a"]
        return ((count % 3).astype(np.int16), {"push": grid[:, 0].astype(np.float16)}), {}

    with vecenv.Collector([Nested] * 3, policy, 9, **way) as collector:
        assert_equal(collector.collect(), Loop([Nested] * 3, policy, 9).collect())


@each_way
def test_a_policy_may_change_or_keep_its_arrays_and_the_caller_its_batch(way):
    def policy(params, obs):
        kept = params.setdefault(len(obs), np.zeros((len(obs), 1)))
        kept[:] = obs[:, :1]
        obs[:] = -1
        return kept, {"obs": obs}

    loop = Loop(walks(), policy, 5)
    with vecenv.Collector(walks(), policy, 5, **way) as collector:
        for _ in range(2):
            assert_equal(batch := collector.collect({}), loop.collect({}))
            batch.obs[:] = batch.rewards[:] = 0


def test_one_step_of_one_env_and_bare_actions_in_a_list():
    with vecenv.Collector(cartpoles(1), lambda _, obs: [1], 1, policy_in="caller") as collector:
        loop = Loop(cartpoles(1), lambda _, obs: (np.ones(1, int), {}), 1)
        for _ in range(12):
            assert_equal(collector.collect(), loop.collect())


def test_the_policy_in_the_caller_acts_on_halves_that_span_the_workers():
    seen = []

    def policy(params, obs):
        seen.append(obs[:, 0])
        return steer(params, obs)

    with vecenv.Collector(walks(5), policy, 2, num_workers=2, policy_in="caller") as collector:
        positions = collector.collect().obs[:2, :, 0]
    assert_same(seen, [row[half::2] for row in positions for half in (0, 1)])


class Gambler(Walk):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.normal() + random.random(), *rest


def noisy(params, obs):
    draws = {"np": np.random.normal(size=len(obs)), "py": [random.random() for _ in obs]}
    return np.zeros((len(obs), 1)), {**draws, "own": params.random(len(obs))}


@pytest.mark.parametrize("way", [*WAYS.values()][1:], ids=str)
def test_the_policys_draws_repeat_differ_everywhere_and_leave_the_envs_alone(way):
    def run(policy, seed=0):
        with vecenv.Collector([Gambler] * 4, policy, 6, seed=seed, **way) as collector:
            params = np.random.default_rng(0)
            return [collector.collect(params) for _ in range(2)]

    first, again, other = run(noisy), run(noisy), run(noisy, seed=1)
    with vecenv.AsyncVectorEnv([Gambler] * 4, autoreset_mode="SameStep", num_workers=1) as envs:
        envs.reset(seed=0)
        for batch, same in zip(first, again, strict=True):
            assert_equal(batch, same)
            assert_same(batch.rewards, np.array([envs.step(row)[1] for row in batch.actions]))
    draws = np.array([[each.extras["np"], each.extras["py"]] for each in first + other])
    own = np.array([batch.extras["own"] for batch in first])
    assert len({*draws.flat, *own.flat}) == draws.size + own.size


def test_every_kind_of_generator_in_params_differs_between_workers_and_rollouts():
    def policy(generators, obs):
        draws = [[each.random() for each in generators] for _ in obs]
        return np.zeros((len(obs), 1)), {"draws": draws}

    params = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    with vecenv.Collector(walks(2), policy, 2, num_workers=2) as collector:
        draws = np.array([collector.collect(params).extras["draws"] for _ in range(2)])
    assert len(set(draws.flat)) == draws.size


def test_in_process_the_envs_keep_the_scripts_generators():
    np.random.seed(5), random.seed(5)
    with vecenv.Collector([Gambler] * 2, noisy, 6, num_workers=0) as collector:
        rewards = collector.collect(np.random.default_rng()).rewards
    np.random.seed(5), random.seed(5)
    assert_same(rewards, Loop([Gambler] * 2, steer, 6).collect()["rewards"])


@each_way
@pytest.mark.parametrize("lag", [0, 1])
def test_a_change_first_affects_the_rollout_that_the_next_collect_starts(way, lag):
    loop = Loop(walks(), steer, 6)
    with vecenv.Collector(walks(), steer, 6, lag=lag, **way) as collector:
        assert_equal(collector.collect(), loop.collect())
        collector.set_attr("gain", 2.0)
        assert collector.apply(lambda env: env.lived) == (6 + 6 * lag,) * 4
        if lag:
            assert_equal(collector.collect(), loop.collect())
        loop.envs.set_attr("gain", 2.0)
        assert_equal(collector.collect(), loop.collect())


def test_with_a_lag_the_workers_go_on_while_the_caller_does_not_wait(tmp_path):
    def policy(params, obs):
        (tmp_path / "calls").open("ab", 0).write(b".")
        return steer(params, obs)

    with vecenv.Collector(walks(2), policy, 5, lag=1, num_workers=1) as collector:
        collector.collect()
        deadline = time.monotonic() + 30
        while (tmp_path / "calls").stat().st_size < 10 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert (tmp_path / "calls").stat().st_size == 10


@each_way
def test_reset_drops_the_rollout_in_flight_and_starts_the_run_again(way):
    params = np.random.default_rng()
    with vecenv.Collector(walks(), noisy, 6, seed=4, lag=1, **way) as collector:
        first = collector.collect(params)
        collector.reset(seed=4)
        assert_same((again := collector.collect(params)).extras["np"], first.extras["np"])
        assert_same(again.obs, first.obs)
        collector.reset(options={"start": 10})
        assert (collector.collect(params).obs[0, :, 0] >= 10).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hosted_simulator_gives_the_batches_of_its_own_loop(workers):
    def simulator(num_envs):
        return SyncVectorEnv(walks(num_envs), autoreset_mode=AutoresetMode.SAME_STEP)

    loop = Loop(walks(5), steer, 9)
    with vecenv.Collector(simulator, steer, 9, num_envs=5, num_workers=workers) as collector:
        for _ in range(2):
            assert_equal(collector.collect(), loop.collect())
        with pytest.raises(ValueError, match="only as a whole, so it has no set_attr"):
            collector.set_attr("gain", 2)


def test_returns_are_those_that_a_wrapper_records_beneath_the_scaling():
    def make():
        env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
        return gym.wrappers.NormalizeReward(env)

    with vecenv.Collector([make] * 4, lambda _, obs: np.ones(len(obs), int), 25) as collector:
        batch = collector.collect()
    assert len(batch.episodes) == batch.terminated.sum() >= 8
    assert_same(batch.episodes.returns, batch.episodes.lengths.astype(float))


@pytest.mark.needs("ALE")
def test_an_atari_game_counts_whole_and_unclipped_as_in_evaluate():
    pytest.importorskip("ale_py")
    from vecenv.envs import AtariEnv

    env_fns = [partial(AtariEnv, "space_invaders", episodic_life=True, reward_clip=True)] * 2
    with vecenv.AsyncVectorEnv(env_fns, num_workers=0) as envs:
        expected = vecenv.evaluate(envs, lambda obs: np.ones(2, int), 2)
    steps = int(expected.lengths.max())
    with vecenv.Collector(env_fns, lambda _, obs: np.ones(len(obs), int), steps) as collector:
        batch = collector.collect()
    assert batch.terminated.sum() > len(batch.episodes) == 2
    assert_same(batch.episodes.returns[batch.episodes.env_ids.argsort()], expected.returns)


def test_the_scripts_classes_and_globals_count_as_they_are_at_each_call():
    code = """
        import gymnasium as gym, numpy as np, vecenv

        class Policy:
            def __call__(self, params, obs):
                noise = rng.random(len(obs))
                return np.zeros(len(obs), int), {"level": np.full(len(obs), level), "noise": noise}

        level, rng = 1, np.random.default_rng(0)
        env_fns = [lambda: gym.make("CartPole-v1")] * 2
        with vecenv.Collector(env_fns, Policy(), 1, num_workers=2) as collector:
            batches = []
            for level in (2, 3):
                batches.append(collector.collect())
        print([batch.extras["level"].tolist() for batch in batches])
        print(len({value for batch in batches for value in batch.extras["noise"].flat}))
    """
    assert output_of(script(code)).splitlines() == ["[[[2, 2]], [[3, 3]]]", "4"]
