"""What `vecenv bench` sets side by side, and how it measures and sums them up."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import platform
import statistics
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import gymnasium

import vecenv
import vecenv.envpool
from vecenv.envpool.tasks.atari import IDS as ATARI_GAMES
from vecenv.pettingzoo import ParallelVectorEnv
from vecenv.registration import SpecFactory, has_classic_vector_env
from vecenv.slices.batched.cores.mujoco import TASKS
from vecenv.system.cpus import processor_name, read_topology
from vecenv.tools.limit import bare_loop, limit
from vecenv.tools.rounds import (
    Round,
    pooling,
    progress_bar,
    random_actions,
    stepping,
    take_turns,
    timed,
)

Lineup = dict[str, Callable[[], contextlib.AbstractContextManager[Round]]]
PEERS = ("limit", "sync", "async", "envpool", "ale")
_PACKAGES = ("vecenv", "gymnasium", "numpy", "mujoco", "ale-py", "vizdoom", "nle", "envpool")


class CannotStart(Exception):
    """The first contender failed, so there is nothing to compare the others with."""


class Target(NamedTuple):
    """An env, as the command line names it."""

    name: str
    keywords: dict[str, Any]
    env_fn: Callable[[], gymnasium.Env]


def line_up(
    target: Target,
    size: int,
    workers: int | None,
    batch: int | None,
    peers: Collection[str],
    pause: float,
) -> Lineup:
    """vecenv comes first, since it is the one that explains an env that cannot be built.

    All but the limit sleep for `pause` seconds before they send a batch of actions.
    """
    env_fns, steps = [target.env_fn] * size, functools.partial(stepping, pause=pause)
    lineup: Lineup = {"vecenv": lambda: steps(vecenv.AsyncVectorEnv(env_fns, num_workers=workers))}
    if batch:
        lineup["vecenv Pool"] = lambda: pooling(
            vecenv.Pool(env_fns, batch, num_workers=workers), batch, pause=pause, seed=0
        )
    if isinstance(target.env_fn, SpecFactory) and (mode := _batched_mode(target.env_fn.spec)):
        spec, keywords = target.env_fn.spec, {**target.keywords, "num_workers": workers}
        lineup["vecenv batched"] = lambda: steps(vecenv.make_vec(spec, size, mode, **keywords))
    if "async" in peers:
        lineup["Gymnasium Async"] = lambda: steps(gymnasium.vector.AsyncVectorEnv(env_fns))
    if "sync" in peers:
        lineup["Gymnasium Sync"] = lambda: steps(gymnasium.vector.SyncVectorEnv(env_fns))
    if "limit" in peers:
        lineup["limit"] = lambda: limit(target.env_fn, size)

    # These take other names for their options, so they join only when there are none.
    if target.keywords or target.name not in vecenv.envpool.list_all_envs():
        return lineup
    libraries: dict[str, Callable] = {}
    if "envpool" in peers and importlib.util.find_spec("envpool"):
        libraries["vecenv.envpool"] = functools.partial(_envpool, "vecenv.envpool", target.name)
        libraries["EnvPool"] = functools.partial(_envpool, "envpool", target.name)
    if "ale" in peers and target.name in ATARI_GAMES:
        libraries["ale-py"] = functools.partial(_ale, ATARI_GAMES[target.name])
    half = batch or (size // 2 if size % 2 == 0 else None)
    for name, start in libraries.items():
        lineup[f"{name} sync"] = functools.partial(start, size, workers or 0, size, pause)
        if half:
            lineup[f"{name} async"] = functools.partial(start, size, workers or 0, half, pause)
    return lineup


def line_up_agents(
    target: Target, size: int, workers: int | None, peers: Collection[str], pause: float
) -> Lineup:
    """The same for a PettingZoo env. A step is one of an env, with all its agents."""

    @contextlib.contextmanager
    def serial() -> Iterator[Round]:
        with contextlib.ExitStack() as stack:
            envs = [stack.enter_context(contextlib.closing(target.env_fn())) for _ in range(size)]
            yield bare_loop(envs, range(size))

    env_fns = [target.env_fn] * size
    lineup: Lineup = {
        "vecenv": lambda: stepping(ParallelVectorEnv(env_fns, num_workers=workers), pause=pause)
    }
    if "sync" in peers:
        lineup["serial loop"] = serial
    if "limit" in peers:
        lineup["limit"] = lambda: limit(target.env_fn, size)
    return lineup


def _batched_mode(spec: gymnasium.envs.registration.EnvSpec) -> str | None:
    """The mode in which `make_vec` steps a slice of this env at a time, if there is one."""
    if str(spec.entry_point).partition(":")[0] in TASKS:
        return "async"
    return "vector_entry_point" if has_classic_vector_env(spec) else None


def _envpool(module: str, task: str, size: int, threads: int, batch: int, pause: float) -> Any:
    make = importlib.import_module(module).make_gymnasium
    pool = make(task, num_envs=size, batch_size=batch, num_threads=threads, seed=0)
    if batch == size:
        return stepping(pool, pause=pause, seed=None)
    return pooling(pool, batch, pause=pause)


@contextlib.contextmanager
def _ale(game: str, size: int, threads: int, batch: int, pause: float) -> Iterator[Round]:
    """ale-py's vector env, with EnvPool's defaults. Its `step` also serves for a partial batch."""
    module = importlib.import_module("ale_py.vector_env")
    envs = module.AtariVectorEnv(
        game, size, batch_size=batch, num_threads=threads, reward_clipping=False
    )
    with contextlib.closing(envs):
        envs.reset(seed=0)
        actions = random_actions(envs.single_action_space, batch, pause)
        yield timed(lambda: envs.step(next(actions)), batch)


def measure(lineup: Lineup, rounds: int, seconds: float) -> dict[str, list[float]]:
    """Each one's rate in each round. One that fails to start is left out, unless it is first."""
    with contextlib.ExitStack() as stack, progress_bar(1 + rounds) as show:
        running: dict[str, Round] = {}
        for number, (name, start) in enumerate(lineup.items()):
            show(f"Starting {name}", number / len(lineup))
            try:
                run = stack.enter_context(start())
                run(seconds / 2)
                running[name] = run
            except Exception as error:
                if not running:
                    raise CannotStart(f"{type(error).__name__}: {error}") from error
                print(f"{name} cannot run this env: {error!r}", file=sys.stderr)

        def goes_on(done: int) -> bool:
            show(f"Round {min(done + 1, rounds)} of {rounds}", 1 + done)
            return done < rounds

        return take_turns(running, seconds, goes_on)


def summarise(rates: dict[str, list[float]]) -> dict[str, dict[str, Any]]:
    """Medians. A ratio is the median of the ratios within each round."""
    return {
        name: {
            "steps_per_second": statistics.median(own),
            "rounds": own,
            "times": {
                other: statistics.median(a / b for a, b in zip(own, theirs, strict=True))
                for other, theirs in rates.items()
                if other != name
            },
        }
        for name, own in rates.items()
    }


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "processor": processor_name(),
        "cores": read_topology().usable_cores,
        "versions": versions,
    }
