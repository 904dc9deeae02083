"""Bad arguments are refused before anything starts, and no option is ignored."""

import pytest
from gymnasium import spaces

import vecenv
from tests.support.envs import Echo, echoes


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env_fns": []}, ValueError, "env_fns is empty"),
        ({"env_fns": Echo}, TypeError, "list of functions"),
        ({"env_fns": [Echo, Echo()]}, TypeError, r"env_fns\[1\] must be a function"),
        ({"env_fns": [dict], "num_workers": 0}, TypeError, "must return a Gymnasium env"),
        ({"autoreset_mode": "next_step"}, ValueError, "next_step"),
        ({"context": "thread"}, ValueError, "context must be None or one of"),
        ({"num_worker": 2}, TypeError, "Unknown option 'num_worker'.*num_workers"),
        ({"num_workers": -1}, ValueError, "num_workers must be an integer of at least 0"),
        ({"num_workers": 1.5}, ValueError, "num_workers must be an integer"),
        ({"num_workers": True}, ValueError, "num_workers must be an integer"),
        ({"threads": 0}, ValueError, "threads must be an integer from 1 to"),
        ({"nice": 20}, ValueError, "nice must be an integer from -20 to 19"),
        ({"affinity": "all"}, ValueError, "affinity must be"),
        ({"affinity": []}, ValueError, "affinity must be"),
        ({"devices": "cuda:0"}, ValueError, "devices must be a list of GPU numbers"),
        ({"step_timeout": 0}, ValueError, "step_timeout must be a positive number"),
        ({"step_timeout": True}, ValueError, "step_timeout must be a positive number"),
        ({"start_timeout": float("nan")}, ValueError, "start_timeout must be a positive number"),
        ({"on_failure": "ignore"}, ValueError, "on_failure must be"),
        ({"max_restarts": 3}, ValueError, 'without on_failure="restart"'),
        ({"keep_daemons": "yes"}, TypeError, "keep_daemons must be True or False"),
        ({"record_dir": 3}, TypeError, "record_dir must be a path"),
    ],
)
@pytest.mark.parametrize("front", [vecenv.AsyncVectorEnv, vecenv.Pool])
def test_a_bad_argument_is_named(front, arguments, error, message):
    with pytest.raises(error, match=message):
        front(**{"env_fns": echoes(2), **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"worker": print}, ValueError, "private pipe protocol"),
        ({"max_concurrency": 0}, ValueError, "max_concurrency must be an integer of at least 1"),
        ({"max_concurrency": 1.0}, ValueError, "max_concurrency must be an integer"),
        ({"observation_mode": "alike"}, ValueError, "observation_mode must be"),
        ({"observation_mode": (spaces.Discrete(2), 3)}, TypeError, "two spaces"),
    ],
)
def test_a_bad_gymnasium_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        vecenv.AsyncVectorEnv(echoes(2), **arguments)


@pytest.mark.parametrize(
    "option",
    [
        {"affinity": [0]},
        {"context": "fork"},
        {"step_timeout": 1},
        {"start_timeout": 1},
        {"on_failure": "restart"},
        {"threads": 1},
        {"devices": [0]},
        {"nice": 0},
        {"keep_daemons": True},
        {"record_dir": "crashes"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_without_workers_an_option_that_needs_one_is_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* needs worker processes"):
        vecenv.AsyncVectorEnv(echoes(2), num_workers=0, **option)
