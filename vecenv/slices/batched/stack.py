"""Puts together the batched forms of a slice's envs and wrappers."""

import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Env

from vecenv.slices.batched.batch import Batch
from vecenv.slices.batched.confinement import Confinement
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.forms import Form, Part, Recogniser, possible_layers, structure
from vecenv.slices.batched.layer import Layer, Unbatchable
from vecenv.slices.batched.sharing import why_in_turn
from vecenv.slices.batched.watch import Snapshot, Watch, Watcher
from vecenv.slices.batched.wrappers.custom import Custom
from vecenv.slices.batched.wrappers.episodes import Idle

# In microseconds:
_COST = 4.0  # A batched step with no layers.
_WATCHING = 1.5  # For each layer, and again for each env, to see that nothing has changed.
_REVIEW, _REVIEW_OF_AN_OBJECT = 80.0, 1.0  # To check the envs after a call, with cold caches.
_FALLBACK = 4.0  # For each env whose core takes the step by itself after all.

# The caller's policy and a batch's NumPy calls drive each other out of the caches. Without this
# factor on the cost, 5 CartPoles or 2 HalfCheetahs lose 4 to 6% beside a torch policy.
_IN_THE_CALLER = 1.5

Chains = dict[int, list[Part]]
"""Some objects of each env, from the core up."""


class Stack:
    """The layers of a slice's envs. Raises `Unbatchable` if their cores have no common form."""

    def __init__(
        self, envs: Mapping[int, Env], recogniser: Recogniser, exposed: bool = False
    ) -> None:
        """`exposed` says that the caller may read or change the envs between any two steps."""
        self._chains = chains = _chains(envs, recogniser)
        self._ids, self._exposed = [*envs], exposed
        self.has_user_code = any(
            part.form.has_user_code for chain in chains.values() for part in chain
        )
        self._confinement = Confinement([part for chain in chains.values() for part in chain])
        self.watcher = Watcher(always=exposed or not self._confinement.holds())
        recogniser.watch_code(self.watcher.code)
        self._layers: list[Layer] = []
        self._idle_saving = 0.0
        self._conditions: dict[int, list[tuple[Callable[[Any], bool], Any]]] = defaultdict(list)
        """For each env, the tests that its objects must pass before it leaves the plain path."""
        self._snapshots = [Snapshot(envs, self.watcher)]
        """The layers' snapshots, from the core up. Each `Custom` layer begins a new one."""
        self._build_layers()
        core = self._layers[0]
        assert isinstance(core, Core)
        self._core, self.kind = core, core.kind
        for env, instance in core.objects.items():
            self._conditions[env].append((core.ready, instance))
        self._cost, self.saving = self._estimate()
        objects = sum(map(len, chains.values())) * (3 if self.has_user_code else 1)
        self.review_cost = _REVIEW + _REVIEW_OF_AN_OBJECT * objects
        self.fewest = break_even(self._cost, self.saving)
        self._waiting = set(envs)
        self._checked_in = self.watcher.turn
        self.why_in_turn = why_in_turn(chains) if self.has_user_code else None
        """Why each env must finish its step before the next begins, or None."""

    def _build_layers(self) -> None:
        levels = {env: _levels(chain) for env, chain in self._chains.items()}
        for depth, ((instance, form), *_) in enumerate(levels[self._ids[0]]):
            level = {env: each[depth] for env, each in levels.items()}
            objects = {env: parts[0].instance for env, parts in level.items()}
            inner = self._layers[-1] if self._layers else None
            with _inspecting(instance):
                self._layers.append(form.layer(objects, inner, self._snapshots[-1]))
                if any(part.is_custom for parts in level.values() for part in parts):
                    self._add_custom(level)
                else:
                    self._watch(level)

    def _add_custom(self, level: Chains) -> None:
        """One layer for all of a level's custom wrappers, which may differ from env to env."""
        below, above, outermost = {}, {}, {}
        for env, parts in level.items():
            places = [k for k, part in enumerate(parts) if part.is_custom]
            start = places[0] if places else len(parts)
            below[env], above[env] = parts[:start], parts[start:]
            outermost[env] = parts[places[-1] if places else -1].instance
        self._watch(below)
        beneath = {env: parts[-1].instance for env, parts in below.items()}
        fewest = break_even(*self._estimate())
        self._snapshots.append(snapshot := Snapshot(level, self.watcher))
        self._layers.append(Custom(outermost, self._layers[-1], snapshot, beneath, fewest))
        self._watch(above)

    def _watch(self, level: Chains) -> None:
        """Add these objects to the latest snapshot, and note what the idle ones need."""

        def read(env: int, watch: Watch) -> tuple:
            return tuple(each for part in level[env] for each in structure(part, watch))

        self._snapshots[-1].add(read)
        for env, parts in level.items():
            for instance, form in parts:
                if issubclass(form.layer, Idle):
                    self._conditions[env].append((form.layer.is_ready, instance))
                    self._idle_saving += form.layer.saving / len(level)

    def _estimate(self) -> tuple[float, float]:
        """The microseconds that the layers so far add to a step, and that they save for an env."""
        watching = _WATCHING if self.watcher.always else 0.0
        cost = _COST + sum(layer.cost + watching for layer in self._layers)
        cost *= _IN_THE_CALLER if self._exposed else 1.0
        return cost, self._idle_saving + sum(layer.saving - watching for layer in self._layers)

    def ready(self, ids: Sequence[int]) -> bool:
        """Whether these envs can step as a batch. An env's first step takes the plain path."""
        watcher = self.watcher
        watcher.turn += self._exposed
        if watcher.turn != self._checked_in:
            self._checked_in = watcher.turn if len(ids) == len(self._ids) else -1
            if not (self._snapshots[-1].holds(ids) and self.watcher.code.intact()):
                watcher.outdated = True
                return False
        if not self._waiting:
            return True
        for env in self._waiting.intersection(ids):
            for is_ready, instance in self._conditions[env]:
                if not is_ready(instance):
                    break
            else:
                self._waiting.remove(env)
        return self._waiting.isdisjoint(ids)

    def step(self, batch: Batch) -> float:
        """Step a batch, and return an estimate of the microseconds saved, which may be negative."""
        core, count = self._core, len(batch.ids)
        core.stepped = 0
        self._layers[-1].step(batch)
        saved = count * self.saving - self._cost
        if core.stepped < count:
            saved -= (count - core.stepped) * (core.saving + _FALLBACK)
        return saved

    def note_real_code(self) -> None:
        """Call this after a reset or a plain step: the user's code may have changed anything."""
        self.watcher.turn += self.has_user_code and self.watcher.always

    def settle(self) -> None:
        """Bring the real envs fully up to date, before other code reads them."""
        self._core.settle()

    def review(self) -> None:
        """Check the envs after a call. Sets `watcher.outdated` if a form has ceased to fit."""
        self.watcher.turn += 1
        self._waiting.update(self._ids)
        self.watcher.outdated |= not self.watcher.code.intact()
        for snapshot in self._snapshots:
            snapshot.holds(self._ids)
        self._core.review()
        self.watcher.outdated |= not (self.watcher.always or self._confinement.holds())
        self._checked_in = self.watcher.turn

    def has_begun_to_share(self) -> bool:
        """Whether the envs' code has come to use a common object since the stack was built."""
        return not self.why_in_turn and why_in_turn(self._chains) is not None

    def require_gain(self, num_envs: int) -> None:
        """Raises `Unbatchable` if so many envs in a worker are quicker on the plain path."""
        if self.why_in_turn and self.fewest > 1:
            raise Unbatchable(self.why_in_turn)
        if self.fewest == sys.maxsize:
            raise Unbatchable("these envs gain less than it costs to pause their wrappers")
        if num_envs < self.fewest:
            raise Unbatchable(f"too few envs: these gain from {self.fewest} in a worker")


def require_a_chance(env: Env, num_envs: int) -> None:
    """Raises `Unbatchable` if the classes alone show that so many such envs cannot gain."""
    cores, *wrappers = possible_layers(env)
    if not (cores and issubclass(cores[0], Core)):
        raise Unbatchable(f"{type(getattr(env, 'unwrapped', env)).__name__} has no batched form")
    most = sum(max(layer.saving for layer in each) for each in (cores, *wrappers) if each)
    if num_envs < break_even(_COST + cores[0].cost, most):
        raise Unbatchable("too few envs in a worker to gain")


def describe_path(env: Env) -> str:
    """A sentence on how a worker would step envs like `env`."""
    try:
        stack = Stack({0: env}, Recogniser())
        stack.require_gain(sys.maxsize)
    except Unbatchable as reason:
        return f"It takes the plain path, one env at a time: {reason}."
    condition = f" where a worker has {stack.fewest} or more" if stack.fewest > 1 else ""
    return f'It is batched as "{stack.kind}"{condition}.'


def break_even(cost: float, saving: float) -> int:
    """How many envs a step must have to be no slower than on the plain path."""
    return math.ceil(cost / saving) if saving > 0 else sys.maxsize


@contextlib.contextmanager
def _inspecting(instance: Env) -> Iterator[None]:
    """Turn any error into `Unbatchable`: the user may have set an attribute to anything."""
    try:
        yield
    except Unbatchable:
        raise
    except Exception as error:
        name = type(instance).__name__
        raise Unbatchable(f"{name} has unexpected attributes ({error})") from error


def _chains(envs: Mapping[int, Env], recogniser: Recogniser) -> Chains:
    """Each env's objects. Any above the layers that all the envs have in common become custom."""
    # A later Gymnasium may mean other things by the same code, and NumPy 1 promotes scalars and
    # arrays differently.
    if not gymnasium.__version__.startswith("1.") or np.__version__.startswith("1."):
        raise Unbatchable("batching needs Gymnasium 1 and NumPy 2")
    chains = {}
    for env, instance in envs.items():
        with _inspecting(instance):
            chains[env] = recogniser.chain(instance)
        core, form = chains[env][0]
        if not issubclass(form.layer, Core):
            raise Unbatchable(f"{type(core).__name__} {form.problem or 'has no batched form'}")
    forms = [[form[:2] for _, form in chain if _has_layer(form)] for chain in chains.values()]
    alike = (len({*level}) == 1 for level in zip(*forms, strict=False))
    common = sum(takewhile(bool, alike))
    if not common:
        raise Unbatchable(f"{type(core).__name__} is not the same in all of a worker's envs")
    for chain in chains.values():
        for place in [k for k, part in enumerate(chain) if _has_layer(part.form)][common:]:
            chain[place] = Part(chain[place].instance, Form(Custom))
    return chains


def _has_layer(form: Form) -> bool:
    return not issubclass(form.layer, Idle | Custom)


def _levels(chain: list[Part]) -> list[list[Part]]:
    """Each object that has a layer of its own, with the idle and custom wrappers round it."""
    levels: list[list[Part]] = []
    for part in chain:
        if _has_layer(part.form):
            levels.append([])
        levels[-1].append(part)
    return levels
