"""A checkpoint of a collector resumes exactly."""

import pickle

import numpy as np
import pytest

import vecenv
from tests.collector.oracle import MEMORY, assert_consistent, assert_equal, remember, steer, walks
from tests.support.compare import assert_same


def exploring(params, obs, state):
    actions, extras, state = remember(params, obs, state)
    return actions + params * np.random.normal(size=actions.shape), extras, state


def build(**options):
    return vecenv.Collector(walks(), exploring, 5, initial_state=MEMORY, **options)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize(
    "way", [{"num_workers": 0}, {"num_workers": 2}, {"policy_in": "caller"}], ids=str
)
def test_a_run_goes_on_exactly_from_a_checkpoint_with_a_rollout_in_flight(way, lag):
    with build(lag=lag, **way) as unsaved:
        expected = [unsaved.collect(float(call)) for call in range(5)]
    with build(lag=lag, **way) as saved, build(lag=lag, seed=9, **way) as resumed:
        saved.collect(0.0), saved.collect(1.0), resumed.collect(7.0)
        state = pickle.dumps(vecenv.state_dict(saved))
        resumed.load_state_dict(pickle.loads(state))
        for call in range(2, 5):
            for collector in (saved, resumed):
                assert_equal(batch := collector.collect(float(call)), expected[call])
                assert batch.version == expected[call].version


def test_a_policy_that_draws_nothing_resumes_exactly_on_other_workers():
    with build(lag=1, num_workers=3) as saved, build(lag=1, policy_in="caller") as resumed:
        saved.collect(0.0)
        resumed.load_state_dict(saved.state_dict())
        for _ in range(3):
            assert_equal(resumed.collect(0.0), saved.collect(0.0))


def test_a_checkpoint_of_another_collector_is_refused_by_the_arguments_name():
    with (
        build(lag=1, num_workers=0) as saved,
        build(num_workers=0) as other,
        pytest.raises(vecenv.VecEnvError, match="the lag 1, and these have 0"),
    ):
        other.load_state_dict(saved.state_dict())


def test_envs_that_are_given_a_state_go_on_from_it():
    with vecenv.Collector(walks(), steer, 2, num_workers=2) as collector:
        state = collector.get_state(0)
        first = collector.collect()
        collector.set_state(state, [1, 3])
        batches = [collector.collect() for _ in range(4)]
    assert_same(batches[0].obs[:, 3], first.obs[:, 0])
    for batch in batches:
        assert_consistent(batch)
