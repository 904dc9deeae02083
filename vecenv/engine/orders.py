"""Cuts a submission into one command for each worker concerned, before anything is sent."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from vecenv.engine.link import Command, Link
from vecenv.engine.protocol import Submission
from vecenv.mirror.arguments import dumps
from vecenv.pickling import Kept, Sealed, seal_or_keep
from vecenv.shm.actions import OverflowActions
from vecenv.shm.buffers import HOME
from vecenv.shm.channel import CALL, RESET, STEP
from vecenv.shm.messages import Call, Step

T = TypeVar("T")
Posts = list[tuple[Link, Command]]

_new = tuple.__new__  # Builds a NamedTuple without its constructor, which is Python.


def sealer(what: str, in_process: bool = False) -> Callable[[Any], Sealed]:
    """A function that pickles each object once, however many envs get it. Errors name `what`."""
    sealed: dict[int, tuple[Sealed, Any]] = {}

    def seal(value: Any) -> Sealed:
        if id(value) not in sealed:
            try:
                sealed[id(value)] = Kept(value) if in_process else dumps(value), value
            except Exception as error:
                raise TypeError(f"{what} cannot be pickled: {error}. Nothing was sent.") from error
        return sealed[id(value)][0]

    return seal


def share_of(by_env: Mapping[int, T], envs: range) -> dict[int, T]:
    """The entries of these envs, in time proportional to the smaller of the two arguments."""
    if len(by_env) < len(envs):
        return {env: value for env, value in by_env.items() if env in envs}
    return {env: by_env[env] for env in envs if env in by_env}


class Orders:
    """Each method returns the commands for one submission, with the link that each goes to."""

    def __init__(self, links: Sequence[Link], in_process: bool) -> None:
        self._links, self._in_process = links, in_process
        self._bounds = np.array([link.envs.start for link in links] + [links[-1].envs.stop])

    def reset(self, submission: Submission) -> Posts:
        """In a batch every worker takes part, to repeat its other envs' observations."""
        ticket, bank = submission.ticket, submission.bank
        shares = self._shares(submission.content)
        if submission.envs is None:
            return [(link, Command(RESET, ticket, bank, message=share)) for link, share in shares]
        return [
            (link, Command(RESET, ticket, HOME, np.array(list(share)), share))
            for link, share in shares
            if share
        ]

    def call(self, submission: Submission) -> Posts:
        call: Call = submission.content
        return [
            (link, Command(CALL, submission.ticket, message=call._replace(calls=share)))
            for link, share in self._shares(call.calls)
            if share
        ]

    def step(self, submission: Submission, in_pieces: bool) -> Posts:
        ticket, bank, envs = submission.ticket, submission.bank, submission.envs
        if envs is None or not in_pieces:
            return [(link, Command(STEP, ticket, bank)) for link in self._links]
        ascending = envs.copy()
        ascending.sort()
        cuts = ascending.searchsorted(self._bounds).tolist()
        return [
            (link, _new(Command, (STEP, ticket, bank, ascending[start:stop], None)))
            for link, start, stop in zip(self._links, cuts, cuts[1:])  # noqa: B905
            if start < stop
        ]

    def with_actions(self, posts: Posts, overflow: OverflowActions, envs: Sequence[int]) -> Posts:
        """Add the actions that don't fit their slots to a step of these envs."""
        seal = seal_or_keep if self._in_process else sealer("The actions")
        rows = dict(self._shares({env: row for row, env in enumerate(envs)}))

        def message(own: dict[int, int]) -> Step:
            return Step(
                None,
                {
                    k: {env: seal(batch[row]) for env, row in own.items()}
                    for k, batch in overflow.items()
                },
            )

        return [(link, command._replace(message=message(rows[link]))) for link, command in posts]

    def _shares(self, by_env: Mapping[int, T]) -> list[tuple[Link, dict[int, T]]]:
        return [(link, share_of(by_env, link.envs)) for link in self._links]
