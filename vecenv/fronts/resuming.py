"""Gathers a checkpoint from an engine's envs, and hands one out to them.

What a load leaves out, besides the limits in docs/resuming.md:

- An env that iterates over a `set` may find it in another order.
- Between a load and the next step, an Atari env may render the following frame. A few games, such
  as Qbert, cannot be saved before their first reset.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from vecenv.engine.core import Engine
from vecenv.errors import VecEnvError
from vecenv.fronts.infos import per_env
from vecenv.pickling import dumps, unseal
from vecenv.shm.results import Results
from vecenv.shm.spaces import SpaceTree
from vecenv.storage.checkpoint import Chunks, Load, Misfit, Record, Result

logger = logging.getLogger("vecenv")

_SHOWN = 3


def save(engine: Engine, strict: bool) -> dict[str, Any]:
    """The engine's part of a checkpoint's content."""
    queue, sound, results = engine.peek()
    queued = dict.fromkeys(queue, Result(0.0, False, False, {}, None))  # For one that raised.
    if results is not None:
        queued.update(zip(sound, _rows(results), strict=True))
    records, chunks = _gather(engine, range(len(engine.everyone)), strict)
    return {
        "strict": strict,
        "records": records,
        "chunks": chunks,
        "queued": dumps(queued),
        "turn": engine.turn,
    }


def save_one(engine: Engine, env: int) -> dict[str, Any]:
    """The engine's part of one env's state."""
    engine.peek()
    (record,), chunks = _gather(engine, [env], strict=None)
    return {"record": record, "chunks": chunks}


def _gather(
    engine: Engine, envs: Sequence[int], strict: bool | None
) -> tuple[list[Record], Chunks]:
    saved = engine.ask("save", {env: engine.broken.get(env) for env in envs})
    records: list[Record] = [record for record, _ in saved]
    _report(envs, [record.problem for record in records], "cannot be saved", strict)
    return records, {digest: chunk for _, own in saved for digest, chunk in own.items()}


def load(engine: Engine, content: dict[str, Any], strict: bool) -> Results:
    """Load a checkpoint's content into all the envs, and return their latest results."""
    records: list[Record] = content["records"]
    everyone, queued = range(len(records)), unseal(content["queued"])
    if strict:
        _report(everyone, [record.problem for record in records], "could not be saved", strict)
    loads: dict[int, Load] = {}
    for envs in [worker.env_ids for worker in engine.workers] or [everyone]:
        digests = (digest for env in envs for digest in records[env].copied.digests())
        own = Load(
            {env: records[env] for env in envs},
            {digest: content["chunks"][digest] for digest in digests},
            {env: queued[env] for env in envs if env in queued},
        )
        loads |= dict.fromkeys(envs, own)
    _refuse_misfits(everyone, engine.ask("check", loads), "checkpoint")
    _load_checked(engine, everyone, strict)
    return engine.resume(everyone, list(queued), content["turn"])


def load_into(engine: Engine, content: dict[str, Any], envs: Sequence[int]) -> Results:
    """Give these envs the state of one, and return the latest results of all the envs."""
    everyone, (queue, _, _) = range(len(engine.everyone)), engine.peek()
    own = Load(dict.fromkeys(everyone, content["record"]), content["chunks"], {}, branching=True)
    misfits = engine.ask("check", dict.fromkeys(envs, own))
    # An argument in which these envs differ among themselves, such as a rank, counts as state.
    if (
        any(misfits)
        and all(each is None or each.only_arguments for each in misfits)
        and (None in misfits or None in engine.ask("check", dict.fromkeys(everyone, own)))
    ):
        misfits = [None] * len(envs)
    _refuse_misfits(envs, misfits, "state")
    _load_checked(engine, envs, strict=None)
    chosen = set(envs)
    return engine.resume(envs, [env for env in queue if env not in chosen], engine.turn)


def _refuse_misfits(envs: Sequence[int], misfits: list[Misfit | None], what: str) -> None:
    reasons = [each and each.reason for each in misfits]
    if text := _listed(envs, reasons, f"does not fit the {what}"):
        raise VecEnvError(f"{text}\nBuild the envs as the saved run did. Nothing was changed.")


def _load_checked(engine: Engine, envs: Sequence[int], strict: bool | None) -> None:
    loaded = engine.ask("load", dict.fromkeys(envs))
    _report(envs, [each and each.problem for each in loaded], "cannot be resumed", strict)


def _rows(results: Results) -> list[Result]:
    _, rewards, terminated, truncated, infos, final = results
    endings = {}
    if final is not None:
        pairs = zip(final.observations, per_env(final.infos), strict=True)
        endings = dict(zip(final.rows.tolist(), pairs, strict=True))
    columns = zip(rewards, terminated.tolist(), truncated.tolist(), per_env(infos), strict=True)
    return [Result(*row, endings.get(k)) for k, row in enumerate(columns)]


def _report(
    envs: Sequence[int], problems: list[str | None], what: str, strict: bool | None
) -> None:
    """Raise or log the envs' problems. `strict` is None where the caller has no such option."""
    text = _listed(envs, problems, what)
    if text and strict is None:
        raise VecEnvError(text)
    if text and strict:
        raise VecEnvError(f"{text}\nWith strict=False, such an env's episode ends as a truncation.")
    if text:
        logger.warning("%s\nOn resuming, such an env's episode ends as a truncation.", text)


def _listed(envs: Sequence[int], problems: Sequence[str | None], what: str) -> str:
    """A line for each of the first few problems, with the envs that have it."""
    alike: dict[str, list[int]] = {}
    for env, problem in zip(envs, problems, strict=True):
        if problem:
            alike.setdefault(problem, []).append(env)
    lines = [
        f"env {first}{f' (like {len(others)} more)' if others else ''} {what}: {problem}."
        for problem, (first, *others) in alike.items()
    ]
    more = [f"There are {len(lines) - _SHOWN} more reasons."] if len(lines) > _SHOWN else []
    return "\n".join(lines[:_SHOWN] + more)


def generators_of(space: Space) -> list[np.random.Generator]:
    """The generators that a space's `sample` draws from, in a fixed order."""
    parts = getattr(space, "spaces", ())
    parts = list(parts.values() if isinstance(parts, Mapping) else parts)
    parts += [space.feature_space] if isinstance(space, spaces.Sequence) else []
    return [space.np_random, *(each for part in parts for each in generators_of(part))]


def form_of(space: Space) -> list[str]:
    """The dtype and shape of each array in a space."""
    return [f"{leaf.dtype}{leaf.shape}" for leaf in SpaceTree(space).arrays]
