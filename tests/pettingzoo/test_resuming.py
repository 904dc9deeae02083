"""Checkpoints of multi-agent envs."""

import pytest

import vecenv
from tests.pettingzoo.envs import Party
from tests.support.compare import assert_same
from vecenv.pettingzoo import ParallelVectorEnv


def particles():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(max_cycles=5)


def pong():
    from pettingzoo.butterfly import cooperative_pong_v6

    return cooperative_pong_v6.parallel_env(max_cycles=5)


def rest(envs):
    return [(envs.step(envs.action_space.sample()), envs.active) for _ in range(9)]


@pytest.mark.filterwarnings("ignore:pkg_resources", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("make", "logged"), [(Party, False), (particles, False), (pong, True)])
@pytest.mark.filterwarnings("ignore:.*without specifying any render mode")
def test_a_resumed_run_has_the_same_agents_and_results(make, logged):
    options = {"num_workers": 0, "checkpoints": logged}
    with ParallelVectorEnv([make] * 2, **options) as envs:
        envs.action_space.seed(0)
        envs.reset(seed=0)
        (latest, *_), active = rest(envs)[-1]
        state, expected = envs.state_dict(), rest(envs)
    with ParallelVectorEnv([make] * 2, **options) as envs:
        assert_same((envs.load_state_dict(state), envs.active), (latest, active))
        assert_same(rest(envs), expected)
        with pytest.raises(TypeError, match="several agents"):
            vecenv.evaluate(envs, print)
