"""The contenders of `vecenv bench`, and how they are measured and summed up."""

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
from gymnasium.vector import VectorEnv

import vecenv
import vecenv.envpool
from vecenv.envpool.tasks.atari import IDS as ATARI_GAMES
from vecenv.pettingzoo import ParallelVectorEnv
from vecenv.registration import SpecFactory, has_classic_vector_env
from vecenv.system.cpus import processor_name, read_topology
from vecenv.tools.agent import torch_policy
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
"""By name, a function that starts each contender."""
PEERS = ("limit", "sync", "async", "envpool", "ale", "no-workers")
_PACKAGES = (
    "vecenv",
    "gymnasium",
    "numpy",
    "mujoco",
    "ale-py",
    "vizdoom",
    "nle",
    "envpool",
    "torch",
)


class CannotStart(Exception):
    """The first contender failed, so there is nothing to compare the others with."""


class Target(NamedTuple):
    """An env, as the command line names it."""

    name: str
    keywords: dict[str, Any]
    env_fn: Callable[[], gymnasium.Env]


class Acting(NamedTuple):
    """What happens between steps. By default that is nothing, and actions are random."""

    pause: float = 0.0
    """Seconds to sleep before each batch of random actions, as while a GPU works."""
    with_torch: bool = False
    """Whether a torch policy chooses the actions."""

    @contextlib.contextmanager
    def rounds(
        self, envs: VectorEnv | vecenv.Pool, batch: int | None = None, **reset: int | None
    ) -> Iterator[Round]:
        """Yield timed rounds of `envs`, and then close them. With `batch`, they are a pool."""
        policy = None
        if self.with_torch:
            try:
                policy = torch_policy(envs.single_observation_space, envs.single_action_space)
            except BaseException:
                envs.close()
                raise
        with (
            pooling(envs, batch, policy, pause=self.pause, **reset)
            if batch
            else stepping(envs, policy, pause=self.pause, seed=reset.get("seed"))
        ) as run:
            yield run


def line_up(
    target: Target,
    size: int,
    workers: int | None,
    batch: int | None,
    peers: Collection[str],
    acting: Acting,
) -> Lineup:
    """The contenders for `size` copies of an env, by name. All but the limit follow `acting`.

    vecenv comes first, since it is the one that explains an env that cannot be built.
    """
    env_fns, rounds = [target.env_fn] * size, functools.partial(acting.rounds, seed=0)
    lineup: Lineup = {"vecenv": lambda: rounds(vecenv.AsyncVectorEnv(env_fns, num_workers=workers))}
    if batch:
        lineup["vecenv Pool"] = lambda: rounds(
            vecenv.Pool(env_fns, batch, num_workers=workers), batch
        )
    if "no-workers" in peers and workers != 0:
        lineup["vecenv num_workers=0"] = lambda: rounds(
            vecenv.AsyncVectorEnv(env_fns, num_workers=0)
        )
    if isinstance(target.env_fn, SpecFactory) and has_classic_vector_env(target.env_fn.spec):
        spec, keywords = target.env_fn.spec, {**target.keywords, "num_workers": workers}
        lineup["vecenv batched"] = lambda: rounds(
            vecenv.make_vec(spec, size, "vector_entry_point", **keywords)
        )
    if "async" in peers:
        lineup["Gymnasium Async"] = lambda: rounds(gymnasium.vector.AsyncVectorEnv(env_fns))
    if "sync" in peers:
        lineup["Gymnasium Sync"] = lambda: rounds(gymnasium.vector.SyncVectorEnv(env_fns))
    if "limit" in peers:
        lineup["limit"] = lambda: limit(target.env_fn, size)

    # EnvPool and ale-py have other names for an env's options, so they join only without any.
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
        lineup[f"{name} sync"] = functools.partial(start, size, workers or 0, size, acting)
        if half:
            lineup[f"{name} async"] = functools.partial(start, size, workers or 0, half, acting)
    return lineup


def line_up_agents(
    target: Target, size: int, workers: int | None, peers: Collection[str], pause: float
) -> Lineup:
    """The contenders for a PettingZoo env. One step is that of one env, with all its agents."""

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


def _envpool(
    module: str, task: str, size: int, threads: int, batch: int, acting: Acting
) -> contextlib.AbstractContextManager[Round]:
    make = importlib.import_module(module).make_gymnasium
    pool = make(task, num_envs=size, batch_size=batch, num_threads=threads, seed=0)
    return acting.rounds(pool, None if batch == size else batch)


@contextlib.contextmanager
def _ale(game: str, size: int, threads: int, batch: int, acting: Acting) -> Iterator[Round]:
    """ale-py's vector env, with EnvPool's defaults. Its `step` also serves for a partial batch."""
    module = importlib.import_module("ale_py.vector_env")
    envs = module.AtariVectorEnv(
        game, size, batch_size=batch, num_threads=threads, reward_clipping=False
    )
    with contextlib.closing(envs):
        envs.reset(seed=0)
        actions = random_actions(envs.single_action_space, batch, acting.pause)
        yield timed(lambda: envs.step(next(actions)), batch)


def measure(lineup: Lineup, rounds: int, seconds: float) -> dict[str, list[float]]:
    """Each contender's steps a second in each round.

    A contender that fails to start is left out. If it is the first, this raises `CannotStart`.
    """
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
    """Each contender's median rate, and its median ratio to each other within a round."""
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
    """The processor, the number of cores and the versions of the packages that matter."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "processor": processor_name(),
        "cores": read_topology().usable_cores,
        "versions": versions,
    }
