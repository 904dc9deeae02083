"""Gathers a checkpoint from an engine's envs, and hands one out to them.

A checkpoint is refused if its envs differ in number, front, autoreset mode, shapes or dtypes, or in
a layer's class, id or plain constructor arguments. `render_mode` and paths may differ.

What a load leaves out, besides the limits in docs/resuming.md:

- Files that an env writes, and memory that it shares, stay those of the new run.
- An env that iterates over a `set` may find it in another order.
- Between a load and the next step, an Atari env may render the following frame. A few games, such
  as Qbert, cannot be saved before their first reset.
- A MuJoCo model may change its values during a run, but not its parts.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from vecenv.engine.core import Engine
from vecenv.errors import VecEnvError
from vecenv.fronts.infos import per_env
from vecenv.pickling import dumps, unseal
from vecenv.shm.messages import Purpose
from vecenv.shm.results import Results
from vecenv.shm.spaces import SpaceTree
from vecenv.storage.checkpoint import Chunks, Load, Record, Result

logger = logging.getLogger("vecenv")

_SHOWN = 3


def save(engine: Engine, strict: bool) -> dict[str, Any]:
    """The engine's part of a checkpoint's content."""
    queue, sound, results = engine.peek()
    queued = dict.fromkeys(queue, Result(0.0, False, False, {}, None))  # For one that raised.
    if results is not None:
        queued.update(zip(sound, _rows(results), strict=True))
    saved = _ask(
        engine, "save", {env: engine.broken.get(env) for env in range(len(engine.everyone))}
    )
    records: list[Record] = [record for record, _ in saved]
    _report([record.problem for record in records], "cannot be saved", strict)
    return {
        "strict": strict,
        "records": records,
        "chunks": {digest: chunk for _, own in saved for digest, chunk in own.items()},
        "queued": dumps(queued),
        "turn": engine.turn,
    }


def load(engine: Engine, content: dict[str, Any], strict: bool) -> Results:
    """Returns the latest results of all the envs."""
    records: list[Record] = content["records"]
    queued = unseal(content["queued"])
    if strict:
        _report([record.problem for record in records], "could not be saved", strict)
    loads = {
        env: Load(record, _chunks_of(record, content["chunks"]), queued.get(env))
        for env, record in enumerate(records)
    }
    if misfits := _listed(_ask(engine, "check", loads), "does not fit the checkpoint"):
        raise VecEnvError(f"{misfits}\nBuild the envs as the saved run did. Nothing was changed.")
    loaded = _ask(engine, "load", dict.fromkeys(loads))
    _report([each.problem for each in loaded], "cannot be resumed", strict)
    return engine.resume(list(queued), content["turn"])


def _ask(engine: Engine, purpose: Purpose, contents: Mapping[int, Any]) -> list[Any]:
    engine.call(contents, purpose=purpose)
    engine.wait()
    return engine.collect_call()


def _chunks_of(record: Record, chunks: Chunks) -> Chunks:
    return {digest: chunks[digest] for digests in record.copied.buffers for digest in digests}


def _rows(results: Results) -> list[Result]:
    _, rewards, terminated, truncated, infos, final = results
    endings = {}
    if final is not None:
        pairs = zip(final.observations, per_env(final.infos), strict=True)
        endings = dict(zip(final.rows.tolist(), pairs, strict=True))
    columns = zip(rewards, terminated.tolist(), truncated.tolist(), per_env(infos), strict=True)
    return [Result(*row, endings.get(k)) for k, row in enumerate(columns)]


def _report(problems: list[str | None], what: str, strict: bool) -> None:
    text = _listed(problems, what)
    if text and strict:
        raise VecEnvError(f"{text}\nWith strict=False, such an env's episode ends as a truncation.")
    if text:
        logger.warning("%s\nOn resuming, such an env's episode ends as a truncation.", text)


def _listed(problems: list[str | None], what: str) -> str:
    alike: dict[str, list[int]] = {}
    for env, problem in enumerate(problems):
        if problem:
            alike.setdefault(problem, []).append(env)
    lines = [
        f"env {first}{f' (like {len(others)} more)' if others else ''} {what}: {problem}."
        for problem, (first, *others) in alike.items()
    ]
    more = [f"There are {len(lines) - _SHOWN} more reasons."] if len(lines) > _SHOWN else []
    return "\n".join(lines[:_SHOWN] + more)


def generators_of(space: Space) -> list[np.random.Generator]:
    """Those that `sample` draws from, in a fixed order."""
    parts = getattr(space, "spaces", ())
    parts = list(parts.values() if isinstance(parts, Mapping) else parts)
    parts += [space.feature_space] if isinstance(space, spaces.Sequence) else []
    return [space.np_random, *(each for part in parts for each in generators_of(part))]


def form_of(space: Space) -> list[str]:
    return [f"{leaf.dtype}{leaf.shape}" for leaf in SpaceTree(space).arrays]
