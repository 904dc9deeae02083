"""Saves a run, loads it in a new process, and compares what follows."""

from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import Env

from vecenv.errors import VecEnvError
from vecenv.storage import checkpoint
from vecenv.tools.checking import probe
from vecenv.tools.checking.findings import Finding
from vecenv.tools.checking.values import fingerprints
from vecenv.vector import AsyncVectorEnv

_OWN_METHODS = (
    "Give the env state_dict() and load_state_dict(), which cover what it keeps outside its "
    "attributes: in a server, a library, a module or a class."
)


def judge_resumption(env_fn: Callable[[], Env], steps: int, timeout: float) -> Finding:
    """Whether the env goes on from a checkpoint as it did in the run that saved it."""
    try:
        with probe.for_real(env_fn, timeout, checkpoints=True) as envs:
            envs.action_space.seed(0)
            for seed in (0, None):  # A later episode, since state often leaks at a reset.
                envs.reset(seed=seed)
                list(_play(envs, steps // 4))
            state, expected = envs.state_dict(), list(_play(envs, steps // 2))
        with probe.for_real(env_fn, timeout, checkpoints=True) as envs:
            envs.load_state_dict(state)
            found = list(_play(envs, steps // 2))
    except VecEnvError as error:
        return Finding("no", str(error).splitlines()[0], "Or pass strict=False, to lose episodes.")
    except Exception as error:
        detail = f"Saved and resumed, it raised {type(error).__name__}: {error}"
        return Finding("fault", detail, _OWN_METHODS)
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                detail = f"A checkpoint loads, but {name} differs at step {step} after it."
                return Finding("fault", detail, _OWN_METHODS)
    if checkpoint.unpack(state)["records"][0].replayed:
        return Finding(
            "ok", "It resumes exactly with checkpoints=True, by a replay of its episode."
        )
    return Finding("ok", "It resumes exactly from state_dict(), in a new process.")


def _play(envs: AsyncVectorEnv, steps: int) -> Iterator[dict[str, Any]]:
    names = "observation", "reward", "terminated", "truncated"
    for _ in range(steps):
        results = zip(names, envs.step(envs.action_space.sample()), strict=False)
        yield {part: hashed for result in results for part, hashed in fingerprints(*result)}
