"""What envs in one process share, and what they never do."""

import os
import random

import numpy as np
import pytest

import vecenv
from tests.support.envs import Echo
from tests.support.lockstep import quick


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("num_workers", [1, None])
def test_one_env_behind_every_factory_becomes_a_copy_each(context, num_workers):
    env = Echo()
    with vecenv.AsyncVectorEnv([lambda: env] * 3, context=context, num_workers=num_workers) as envs:
        envs.reset()
        assert envs.step([4, 5, 6])[0].tolist() == [[0, 0, 1, 4], [0, 0, 1, 5], [0, 0, 1, 6]]


def test_one_env_behind_every_factory_is_refused_where_it_is_not_copied():
    env = Echo()
    with pytest.raises(vecenv.VecEnvError, match="env 0 and env 1 returned the same object"):
        vecenv.AsyncVectorEnv([lambda: env] * 2, num_workers=0)


class Greedy(Echo):
    def reset(self, *, seed=None, options=None):
        self.level = options.pop("level")
        return super().reset(seed=seed)


def test_each_env_in_a_worker_gets_its_own_options_and_attribute_values():
    with vecenv.AsyncVectorEnv([Greedy] * 2, **quick(1)) as envs:
        options = {"level": 3}
        envs.reset(options=options)
        assert envs.get_attr("level") == (3, 3) and options == {"level": 3}
        envs.set_attr("resets", [[]] * 2)
        envs.reset(options=options)
        assert [len(resets) for resets in envs.get_attr("resets")] == [1, 1]


def test_without_workers_the_callers_state_is_left_alone():
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), os.sched_getaffinity(0)

    before, variables = state(), dict(os.environ)
    with vecenv.AsyncVectorEnv([Echo] * 2, num_workers=0) as envs:
        envs.reset(seed=0)
        envs.set_attr("pid", os.getpid)
        assert envs.call("pid") == (os.getpid(),) * 2
        assert envs.workers == envs.processes == []
    assert state() == before and dict(os.environ) == variables
