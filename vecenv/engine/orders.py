"""Cuts a submission into one command for each worker concerned, before anything is sent."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.engine.link import Command, Link
from vecenv.pickling import Kept, Sealed, dumps, seal_or_keep
from vecenv.shm.actions import Loose
from vecenv.shm.buffers import HOME
from vecenv.shm.channel import CALL, RESET, STEP
from vecenv.shm.messages import Call, Reset, Step

Posts = list[tuple[Link, Command]]


class Orders:
    def __init__(self, links: list[Link], local: bool) -> None:
        self._links, self._local = links, local
        self._bounds = np.array([link.envs.start for link in links] + [links[-1].envs.stop])

    def reset(
        self, arguments: Mapping[int, tuple[int | None, Any]], bank: int, ticket: int
    ) -> Posts:
        """Without a ticket every worker takes part, to repeat its other envs' observations."""
        seal = self._sealer("The options")
        sealed = {
            env: (seed, None if options is None else seal(options))
            for env, (seed, options) in arguments.items()
        }
        return [
            (
                link,
                Command(
                    RESET, bank, ticket, np.array(list(share)) if ticket else None, Reset(share)
                ),
            )
            for link, share in self._by_link(sealed)
            if share or not ticket
        ]

    def loose_step(self, loose: Loose, bank: int) -> Posts:
        messages = self._loose_actions(loose, range(self._links[-1].envs.stop))
        return [(link, Command(STEP, bank, message=message)) for link, message in messages.items()]

    def stream_step(self, loose: Loose, envs: np.ndarray, ticket: int) -> Posts:
        messages = self._loose_actions(loose, envs.tolist()) if loose else {}
        ascending = envs.copy()
        ascending.sort()
        cuts = ascending.searchsorted(self._bounds).tolist()
        return [
            (link, Command(STEP, HOME, ticket, ascending[start:stop], messages.get(link)))
            for link, start, stop in zip(self._links, cuts, cuts[1:], strict=False)
            if start < stop
        ]

    def call(self, calls: Mapping[int, tuple[Callable, tuple]], setting: str | None) -> Posts:
        seal = self._sealer("The arguments")
        shares = self._by_link({env: seal(call) for env, call in calls.items()})
        return [
            (link, Command(CALL, message=Call(share, setting))) for link, share in shares if share
        ]

    def _loose_actions(self, loose: Loose, envs: Sequence[int]) -> dict[Link, Step]:
        seal = seal_or_keep if self._local else self._sealer("The actions")
        return {
            link: Step(
                None, {k: {e: seal(b[row]) for e, row in rows.items()} for k, b in loose.items()}
            )
            for link, rows in self._by_link({env: row for row, env in enumerate(envs)})
        }

    def _by_link(self, by_env: dict[int, Any]) -> list[tuple[Link, dict[int, Any]]]:
        shares: list[dict[int, Any]] = [{} for _ in self._links]
        owners = self._bounds.searchsorted(list(by_env), "right").tolist()
        for owner, (env, value) in zip(owners, by_env.items(), strict=True):
            shares[owner - 1][env] = value
        return list(zip(self._links, shares, strict=True))

    def _sealer(self, what: str) -> Callable[[Any], Sealed]:
        """Pickles each object once, and before anything is sent."""
        sealed: dict[int, tuple[Sealed, Any]] = {}

        def seal(value: Any) -> Sealed:
            if id(value) not in sealed:
                try:
                    sealed[id(value)] = Kept(value) if self._local else dumps(value), value
                except Exception as error:
                    raise TypeError(
                        f"{what} cannot be pickled: {error}. Nothing was sent."
                    ) from error
            return sealed[id(value)][0]

        return seal
