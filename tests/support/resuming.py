"""Compares a resumed run with the one that never stopped."""

import copy
import pickle

import vecenv
from tests.support.compare import assert_same


def play(envs, steps):
    """With actions from the space's own generator, which a checkpoint covers."""
    results = []
    for _ in range(steps):
        results.append(copy.deepcopy(envs.step(envs.action_space.sample())))
        *_, terminated, truncated, info = results[-1]
        for each in (info, info.get("final_info", {})):
            each.get("episode", {}).pop("t", None)  # Wall-clock time.
        if envs.autoreset_mode.value == "Disabled" and (terminated | truncated).any():
            results.append(envs.reset(options={"reset_mask": terminated | truncated}))
    return results


def vector(env_fn, count=2, num_workers=0, **options):
    context = "fork" if num_workers else None
    options = {"context": context, "num_workers": num_workers, **options}
    return vecenv.AsyncVectorEnv([env_fn] * count, **options)


def started(envs):
    envs.action_space.seed(0)
    envs.reset(seed=3)
    return envs


def assert_resumes(env_fn, before, after, workers=(0, 0), prepare=None, **options):
    """The saved run goes on undisturbed, and so does a resumed one, which is then saved again."""

    def run_up(envs):
        started(envs)
        if prepare:
            prepare(envs)
        return play(envs, before)

    with vector(env_fn, num_workers=workers[0], **options) as envs:
        latest = run_up(envs)[-1][0]
        expected = play(envs, after)
    with vector(env_fn, num_workers=workers[0], **options) as envs:
        run_up(envs)
        state = pickle.loads(pickle.dumps(envs.state_dict()))
        assert_same(play(envs, after), expected)
    with vector(env_fn, num_workers=workers[1], **options) as envs:
        assert_same(envs.load_state_dict(state), latest)
        first = play(envs, 1)
        again = envs.state_dict()
        assert_same(first + play(envs, after - 1), expected)
        envs.load_state_dict(again)  # Into used envs, this time.
        assert_same(first + play(envs, after - 1), expected)
    return state
