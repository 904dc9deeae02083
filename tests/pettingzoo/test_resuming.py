"""Checkpoints of multi-agent envs."""

from functools import partial

import pytest

import vecenv
from tests.pettingzoo.envs import Party
from tests.support.compare import assert_same
from vecenv.pettingzoo import AgentVectorEnv, ParallelVectorEnv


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


def test_the_rows_action_space_samples_the_same_after_a_load():
    def build():
        return AgentVectorEnv(ParallelVectorEnv([partial(Party, alike=True)] * 2, num_workers=0))

    def sampled(rows):
        return [(rows.action_space.sample(), rows.single_action_space.sample()) for _ in range(5)]

    with build() as rows, build() as resumed:
        latest, _ = rows.reset(seed=0)
        sampled(rows)
        assert_same(resumed.load_state_dict(rows.state_dict()), latest)
        assert_same(sampled(resumed), sampled(rows))
        assert_same(resumed.load_state_dict(rows.envs.state_dict()), latest)


def test_a_branch_has_the_agents_of_its_source():
    with ParallelVectorEnv([Party] * 2, num_workers=0) as envs:
        envs.action_space.seed(0)
        start, _ = envs.reset(seed=0)
        state, active = envs.get_state(1), {k: v[[1, 1]] for k, v in envs.active.items()}
        while all((envs.active[agent] == active[agent]).all() for agent in active):
            envs.step(envs.action_space.sample())
        assert list(envs.set_state(state)) == list(start)
        assert_same(envs.active, active)
