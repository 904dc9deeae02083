"""Any wrapper that has no batched form, such as the user's own.

Each env's real `step` runs in a greenlet, which pauses where it calls `step` on the env beneath.
When all have paused or returned, the layers beneath step the paused ones as a batch, and these go
on with their results. Whatever else the wrapper does, it does to the real objects.
"""

import contextvars
from collections.abc import Callable, Iterable
from operator import is_, itemgetter
from time import perf_counter
from typing import Any

from greenlet import getcurrent, greenlet
from gymnasium import Env
from numpy import ndarray

from vecenv.shm.channel import ACTIVITY
from vecenv.slices.batched.batch import STEPPING, Batch, Column, StepResult
from vecenv.slices.batched.layer import Layer, Objects
from vecenv.slices.batched.watch import Snapshot

_observation = itemgetter(0)


def _serve(
    env: int, wrapper: Env, beneath: Env, asked: dict[int, Any], results: dict[int, StepResult]
) -> None:
    """One env's greenlet. It lasts from step to step, since to start one costs more than a step.

    It is sent an action, and puts the wrapper's result in `results`. When the wrapper steps the env
    beneath, it puts that action in `asked` and waits for one of these:

    - a tuple, which is the result, or an exception to raise;
    - None, if the env beneath is to take the step by itself;
    - a function, to run before it waits again.

    While the wrapper's code runs, an attribute of the env beneath hides that env's `step`. A
    stand-in for the whole env would show in `isinstance`, and catch what is assigned to it.
    """
    # Only the id: a greenlet that refers to itself is never collected.
    attributes, own = vars(beneath), id(getcurrent())

    def step(*arguments: Any, **keywords: Any) -> Any:
        current: Any = getcurrent()
        is_plain_call = len(arguments) == 1 and not keywords
        if is_plain_call and id(current) == own and attributes.get("step") is step:
            asked[env] = arguments[0]
            del attributes["step"], attributes["__reduce_ex__"]
            answer = current.parent.switch()
            while callable(answer):
                answer = current.parent.switch(_attempt(answer))
            attributes["step"], attributes["__reduce_ex__"] = step, reduce
            if type(answer) is tuple:
                return answer
            if answer is not None:
                raise answer
        return type(beneath).step(beneath, *arguments, **keywords)

    def reduce(protocol: int) -> Any:
        """A copy or a pickle of the env beneath must not get a `step` that moves the original."""
        unhook()
        return type(beneath).__reduce_ex__(beneath, protocol)

    def unhook() -> None:
        if attributes.pop("__reduce_ex__", None) and attributes.get("step") is step:
            del attributes["step"]

    while True:
        action = _caller().switch()
        if "step" not in attributes:
            attributes["step"], attributes["__reduce_ex__"] = step, reduce
        try:
            results[env] = wrapper.step(action)
        finally:
            unhook()


def _caller() -> Any:
    """The greenlet that the running one returns to."""
    return getcurrent().parent


def _attempt(job: Callable[[], None]) -> BaseException | None:
    """Run a job and return what it raises, so that no env's wrapper catches the batch's Ctrl-C."""
    try:
        job()
    except BaseException as error:
        return error
    return None


class Custom(Layer):
    """Steps a run of adjacent wrappers that have no batched form.

    `objects` are the outermost wrappers of the run, and `beneath` are the envs that the run wraps.
    """

    reads_observations = True
    saving, cost = -7.0, 15.0

    def __init__(
        self,
        objects: Objects,
        inner: Layer,
        snapshot: Snapshot,
        beneath: Objects,
        fewest: int,
    ) -> None:
        """The layers beneath gain from `fewest` envs in a step."""
        super().__init__(objects, inner, snapshot)
        self._beneath, self._fewest = beneath, fewest
        self._greenlets: dict[int, greenlet] = {}
        self._caller: greenlet | None = None
        self._context: contextvars.Context | None = None
        self._asked: dict[int, Any] = {}
        self._results: dict[int, StepResult] = {}

    def step(self, batch: Batch) -> None:
        self._prepare_greenlets()
        asked, given = self._asked, [*batch.actions]
        inner, handed = batch, []
        try:
            self._resume(batch, batch.ids, given)
            while asked:
                ids, actions = [*asked], [*asked.values()]
                asked.clear()
                inner = batch.part(ids, _column(actions, given, batch.actions), {})
                handed = self._step_beneath(inner)
                self._resume(batch, ids, self._answers(ids, inner, handed))
        except BaseException:
            self._abandon()
            raise
        self.snapshot.holds(batch.ids)  # A wrapper may even have changed those above it.
        batch.accept(self._results)
        self._results.clear()
        rows = [*map(_observation, handed)]
        batch.observations = _column(batch.observations, rows, inner.observations)

    def _prepare_greenlets(self) -> None:
        """Give each env a greenlet that returns to the caller's and shares its `np.errstate`."""
        caller: Any = getcurrent()
        greenlets = self._greenlets
        if caller.gr_context is None:
            contextvars.copy_context()  # Python makes a thread's context at its first use.
        context = caller.gr_context
        if caller is not self._caller or context is not self._context:
            self._context, self._caller = context, caller
            try:
                for each in greenlets.values():
                    each.parent, each.gr_context = caller, self._context
            except ValueError:  # They belong to another thread.
                greenlets.clear()
        for env in () if len(greenlets) == len(self.objects) else self.objects.keys() - greenlets:
            new = greenlet(_serve)
            new.gr_context = self._context
            new.switch(env, self.objects[env], self._beneath[env], self._asked, self._results)
            greenlets[env] = new

    def _resume(self, batch: Batch, ids: Iterable[int], messages: Iterable[Any]) -> None:
        """Run each env's wrapper until it pauses, returns or raises."""
        self.watcher.turn += self.watcher.always
        greenlets, words, seconds = self._greenlets, batch.words, batch.seconds
        for env, message in zip(ids, messages):  # noqa: B905
            words[ACTIVITY] = STEPPING + env
            start = 0.0 if seconds is None else perf_counter()
            try:
                greenlets[env].switch(message)
            except Exception as error:
                batch.errors[env] = error
                del greenlets[env]
            if seconds is not None:
                seconds[env] += perf_counter() - start

    def _step_beneath(self, inner: Batch) -> list[StepResult]:
        """Step the layers beneath and return the results, or none if each env must step alone."""
        if len(inner.ids) < self._fewest or not self.inner.snapshot.holds(inner.ids):
            return []
        # On top of a paused wrapper, so that the report of a crash shows the wrapper's frame too.
        if (
            error := self._greenlets[inner.ids[0]].switch(lambda: self.inner.step(inner))
        ) is not None:
            raise error
        return inner.results()

    def _answers(self, ids: list[int], inner: Batch, results: list[StepResult]) -> Iterable[Any]:
        if len(results) == len(ids):
            return results
        return map((dict(zip(inner.ids, results, strict=False)) | inner.errors).get, ids)

    def _abandon(self) -> None:
        """Unwind the paused wrappers, after Ctrl-C or SIGTERM."""
        greenlets, self._greenlets = self._greenlets, {}
        self._asked, self._results = {}, {}
        for each in greenlets.values():
            each.throw()


def _column(values: list[Any], rows: list[Any], whole: Column) -> Column:
    """An array in place of its rows, if the wrappers have only passed those on."""
    same = type(whole) is ndarray and len(values) == len(rows) and all(map(is_, values, rows))
    return whole if same else values
