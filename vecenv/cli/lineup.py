"""Chooses what `vecenv bench` sets side by side."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Collection, Iterator
from typing import Any

import gymnasium

import vecenv
import vecenv.envpool
from vecenv.cli.targets import Target
from vecenv.envpool.tasks.atari import IDS as ATARI_GAMES
from vecenv.registration import SpecFactory
from vecenv.slices.batched.mujoco_tasks import TASKS
from vecenv.tools.rounds import Round, limit, pooling, random_actions, stepping, timed

Lineup = dict[str, Callable[[], contextlib.AbstractContextManager[Round]]]
PEERS = ("limit", "sync", "async", "envpool", "ale")


def line_up(
    target: Target, size: int, workers: int | None, batch: int | None, peers: Collection[str]
) -> Lineup:
    """vecenv comes first, since it is the one that explains an env that cannot be built."""
    env_fns = [target.env_fn] * size
    lineup: Lineup = {
        "vecenv": lambda: stepping(vecenv.AsyncVectorEnv(env_fns, num_workers=workers))
    }
    if batch:
        lineup["vecenv Pool"] = lambda: pooling(
            vecenv.Pool(env_fns, batch, num_workers=workers), size, batch, seed=0
        )
    if mode := _batched_mode(target):
        keywords = {**target.keywords, "num_workers": workers}
        lineup["vecenv batched"] = lambda: stepping(
            vecenv.make_vec(target.name, size, mode, **keywords)
        )
    if "async" in peers:
        lineup["Gymnasium Async"] = lambda: stepping(gymnasium.vector.AsyncVectorEnv(env_fns))
    if "sync" in peers:
        lineup["Gymnasium Sync"] = lambda: stepping(gymnasium.vector.SyncVectorEnv(env_fns))
    if "limit" in peers:
        lineup["limit"] = lambda: limit(target.env_fn, size)

    # These take other names for their options, so they join only when there are none.
    half = batch or (size // 2 if size % 2 == 0 else None)
    task = (
        target.name
        if not target.keywords and target.name in vecenv.envpool.list_all_envs()
        else None
    )
    if task and "envpool" in peers and importlib.util.find_spec("envpool"):
        for name, module in (("vecenv.envpool", "vecenv.envpool"), ("EnvPool", "envpool")):
            start = functools.partial(_envpool, module, task, size, workers or 0)
            lineup[f"{name} sync"] = functools.partial(start, size)
            if half:
                lineup[f"{name} async"] = functools.partial(start, half)
    if task in ATARI_GAMES and "ale" in peers:
        lineup["ale-py sync"] = lambda: _ale(ATARI_GAMES[task], size, workers or 0, size)
        if half:
            lineup["ale-py async"] = lambda: _ale(ATARI_GAMES[task], size, workers or 0, half)
    return lineup


def _batched_mode(target: Target) -> str | None:
    """The mode in which `make_vec` steps a slice of this env at a time, if there is one."""
    if not isinstance(target.env_fn, SpecFactory):
        return None
    spec = target.env_fn.spec
    if str(spec.entry_point).partition(":")[0] in TASKS:
        return "async"
    # Elsewhere, as with ALE, a vector entry point may be another env than the single one.
    classic = str(spec.vector_entry_point).startswith("gymnasium.envs.classic_control.")
    return "vector_entry_point" if classic else None


def _envpool(module: str, task: str, size: int, threads: int, batch: int) -> Any:
    make = importlib.import_module(module).make_gymnasium
    pool = make(task, num_envs=size, batch_size=batch, num_threads=threads, seed=0)
    return stepping(pool, None) if batch == size else pooling(pool, size, batch)


@contextlib.contextmanager
def _ale(game: str, size: int, threads: int, batch: int) -> Iterator[Round]:
    """ale-py's vector env, with EnvPool's defaults. Its `step` also serves for a partial batch."""
    module = importlib.import_module("ale_py.vector_env")
    envs = module.AtariVectorEnv(
        game, size, batch_size=batch, num_threads=threads, reward_clipping=False
    )
    with contextlib.closing(envs):
        envs.reset(seed=0)
        actions = random_actions(envs.single_action_space, batch)
        yield timed(lambda: envs.step(next(actions)), batch)
