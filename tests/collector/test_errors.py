"""What is wrong with the arguments, the policy or params is named."""

import threading

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.collector.oracle import Loop, Walk, assert_equal, steer, walks


class Talking(Walk):
    observation_space = gym.spaces.Dict(words=gym.spaces.Text(5))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        *(({"steps": bad}, "steps must be") for bad in (0, 1.5, True, "8", None, 10**30)),
        *(({"lag": bad}, "lag must be") for bad in (2, -1, 0.5, None)),
        *(({"seed": bad}, "seed must be") for bad in (-1, "0", [1, 2])),
        *(({"policy_in": bad}, "policy_in must be") for bad in ("gpu", None, np.ones(2))),
        ({"policy": 3}, "policy must be a function"),
        ({"env_fns": Walk}, "env_fns must be a list"),
        ({"num_envs": 2}, "With num_envs, env_fns must be one function"),
        ({"env_fns": Walk, "num_envs": 0}, "num_envs must be"),
        ({"initial_state": {"h": "zeros"}}, r"initial_state\['h'\] must be an array"),
        ({"initial_state": ()}, "initial_state holds no array"),
        ({"autoreset_mode": "NextStep"}, "Unknown option 'autoreset_mode'"),
        ({"env_fns": [Talking]}, r"observation space\['words'\] is Text"),
        ({"env_fns": lambda num_envs: gym.make_vec("CartPole-v1", 2), "num_envs": 2}, "same-step"),
        ({"env_fns": walks(1000), "steps": 10**9}, "steps=1,000,000,000 .* bytes of shared memory"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_argument_is_named(arguments, text):
    with pytest.raises((TypeError, ValueError, vecenv.VecEnvError), match=text):
        vecenv.Collector(**{"env_fns": walks(2), "policy": steer, "num_workers": 0, **arguments})


def zeros(obs):
    return np.zeros((len(obs), 1))


def is_later(obs):
    return obs[0, 1] > 0


WRONG = {
    r"must return \(actions, extras\).*found \(ndarray, ndarray\)": lambda o: (zeros(o), zeros(o)),
    "A state needs initial_state=": lambda o: (zeros(o), {}, zeros(o)),
    "actions must be an array or a tensor of numbers; found None": lambda o: None,
    r"actions must have a row for each of the \d envs": lambda o: np.zeros((7, 1)),
    r"actions must have the shape \(\d, 1\)": lambda o: o,
    r"extras\['logp'\] must have a row for each": lambda o: (zeros(o), {"logp": 0.5}),
    r"extras\['a'\] must be an array": lambda o: (zeros(o), {"a": ["x"] * len(o)}),
    r"returned extras\['a'\], which its first": lambda o: (
        zeros(o),
        {"a": o} if is_later(o) else {},
    ),
    "actions is float32 .* earlier steps made it float64": lambda o: zeros(o).astype(
        "f4" if is_later(o) else "f8"
    ),
    "bytes of shared memory": lambda o: (zeros(o), {"x": np.broadcast_to(0.0, (len(o), 10**13))}),
}


@pytest.mark.parametrize("way", [{"num_workers": 2}, {"policy_in": "caller"}], ids=str)
def test_what_a_policy_gets_wrong_is_named(way):
    with vecenv.Collector(walks(), lambda wrong, obs: wrong(obs), 3, **way) as collector:
        for text, wrong in WRONG.items():
            with pytest.raises(vecenv.VecEnvError, match=text):
                collector.collect(wrong)
            collector.reset()


def test_a_state_unlike_the_initial_one_is_named():
    def policy(wrong, obs, state):
        return zeros(obs), {}, wrong(state)

    with vecenv.Collector(walks(), policy, 3, initial_state={"h": np.zeros(3)}) as collector:
        for text, wrong in {
            r"state\['h'\] is float32 .* initial_state makes it float64": lambda s: {
                "h": s["h"].astype("f4")
            },
            r"no state\['h'\], which initial_state has": lambda s: {"c": s["h"]},
        }.items():
            with pytest.raises(vecenv.VecEnvError, match=text):
                collector.collect(wrong)
            collector.reset()


def test_workers_whose_policies_disagree_are_not_merged():
    def policy(_, obs):
        return zeros(obs), {"x": np.zeros(len(obs), "f4" if len(obs) == 1 else "f8")}

    with (
        vecenv.Collector(walks(3), policy, 3, num_workers=2) as collector,
        pytest.raises(vecenv.VecEnvError, match=r"extras\['x'\] is float64 .* float32"),
    ):
        collector.collect()


def test_rewards_of_several_numbers_are_refused():
    def make():
        return gym.wrappers.TransformReward(Walk(), lambda reward: np.array([reward, 1.0]))

    with vecenv.Collector([make], steer, 3) as collector, pytest.raises(ValueError, match="reward"):
        collector.collect()


def test_a_policys_exception_has_its_type_and_traceback():
    def policy(params, obs):
        return params["weights"]

    with vecenv.Collector(walks(), policy, 3) as collector, pytest.raises(KeyError) as caught:
        collector.collect({})
    assert "while the policy ran" in caught.value.__notes__[0]
    assert 'return params["weights"]' in str(caught.value.__cause__)


def test_refused_params_change_nothing():
    def policy(params, obs):
        return steer(None, obs)

    loop, good = Loop(walks(), steer, 3), {"w": [np.zeros(2)], "step": 1}
    with vecenv.Collector(walks(), policy, 3, lag=1) as collector:
        assert_equal(collector.collect(good), loop.collect())
        for text, params in {
            r"params\['w'\]\[0\] was float64 of shape \(2,\), .* \(3,\)": {
                **good,
                "w": [np.ones(3)],
            },
            r"params\['step'\] was a single value, and now it is absent": {"w": good["w"]},
            "cannot be pickled": {**good, "step": threading.Lock()},
        }.items():
            with pytest.raises((TypeError, ValueError), match=text):
                collector.collect(params)
        assert_equal(batch := collector.collect({**good, "step": 2.5}), loop.collect())
        assert batch.version == 0
