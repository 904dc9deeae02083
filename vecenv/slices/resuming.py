"""Saves a slice's envs, and loads them: by a copy, by a replay, or as the end of an episode."""

import contextlib
import functools
import gc
import typing
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
from gymnasium import Env

from vecenv.pickling import Kept, Sealed, dumps, seal, unseal
from vecenv.shm.channel import ACTIVITY, CALL, RESET, activity
from vecenv.shm.failures import capture
from vecenv.shm.messages import Call
from vecenv.simulators import SIMULATORS
from vecenv.slices import rebuilding, replaying
from vecenv.slices.envs import Envs
from vecenv.slices.episodes import Episodes
from vecenv.slices.protocol import Context
from vecenv.slices.settings import COPY, COPY_DATA, MARK, Settings, is_a_call, shortened
from vecenv.storage import layers, origin, refilling
from vecenv.storage.attributes import layers_of, saves_itself
from vecenv.storage.checkpoint import Chunks, Load, Loaded, Misfit, Pickled, Record, Result
from vecenv.storage.classes import methods_of, remembered
from vecenv.storage.reading import Reader

_OWN_METHODS = "give it state_dict() and load_state_dict()"
_KEPT_BYTES = 1 << 20
_TRUSTED_FILES = (*gymnasium.__path__, typing.__file__)  # `Env` inherits from `typing.Generic`.


class _Received:
    """A `Load`, with the work on it that its envs have in common."""

    def __init__(self, sealed: Sealed, earlier: "_Received | None") -> None:
        self.sealed = sealed
        self.load: Load = unseal(sealed)
        self.reader: Reader = Reader(self.load.chunks, earlier.reader if earlier else None)
        self.read_progress = functools.lru_cache(1)(lambda data: unseal(zlib.decompress(data)))


class _Checked(NamedTuple):
    """One env's record, read and found to fit."""

    received: _Received
    progress: dict[str, Any]
    restore: Callable[[], None]


class Resumer:
    """Saves and loads the envs of one slice.

    A load has three stages, so that a checkpoint that any env refuses changes none: a check
    reads it, the load puts it into the envs, and `publish` writes their results.
    """

    def __init__(self, context: Context, envs: Envs, episodes: Episodes) -> None:
        self._context, self._envs, self._episodes = context, envs, episodes
        self._generators = context.generators
        self._checked: dict[int, _Checked] = {}
        self._results: dict[int, Result | None] = {}
        self._branch: _Received | None = None
        """The latest state from `set_state`, if it is small. A search often returns to it."""
        self._identities: dict[int, tuple[list[weakref.ref[Env]], list[str]]] = {}
        self._models: dict[int, dict[int, object]] = {}
        """For envs that run only Gymnasium's code: the `models` of `layers.prepare`."""
        self._models_at = (0, 0)
        """The counts of calls and of rebuilds for which those hold."""

    def save(self, message: Call) -> None:
        """Each env returns its `Record`, and the chunks that no env before it has.

        With the setting `COPY`, it folds its settings instead, and returns those.
        """
        chunks: Chunks = {}

        def save_one(env: int, broken: Sealed) -> tuple[Record, Chunks]:
            known = len(chunks)
            record = self._save(env, unseal(broken), chunks)
            return record, dict([*chunks.items()][known:])

        instances = self._envs.instances
        cores = [layers_of(instances[env])[-1] for env in message.calls if env in instances]
        with contextlib.ExitStack() as stack:
            for simulator in SIMULATORS:
                stack.enter_context(simulator.saving(cores))
            self._for_each(message, self._fold if message.setting == COPY else save_one)

    def load(self, message: Call) -> None:
        """Check a `Load` or put it into the envs, as the message's purpose says."""
        with _no_collections():
            if message.purpose == "load":
                self._for_each(message, self._load)
            else:
                self._check_all(message)

    def _check_all(self, message: Call) -> None:
        self._checked.clear()
        if self._models_at != (counts := (self._envs.calls, self._envs.changes)):
            self._models, self._models_at = {}, counts
        # All the envs are sent one and the same `Load`, and a branch has one record for them all.
        sealed, received = next(iter(message.calls.values())), self._branch
        if received is None or received.sealed != sealed:
            received = _Received(sealed, received)
        is_small = sum(map(len, received.load.chunks.values())) < _KEPT_BYTES
        self._for_each(message, functools.partial(self._check, received))
        self._branch = received if received.load.branching and is_small else None

    def _for_each(self, message: Call, function: Callable[[int, Sealed], Any]) -> None:
        context, reply = self._context, self._context.outbox.open()
        sealer: Callable[[Any], Sealed] = seal if context.in_worker else Kept
        for env, content in message.calls.items():
            context.words[ACTIVITY] = activity(CALL, env)
            if message.purpose == "save":  # A load gives the env other generators in any case.
                self._generators.enter(env)
            try:
                reply.returns[env] = sealer(function(env, content))
            except Exception as error:
                reply.failures.append(capture(env, message.purpose, error, sealer))

    def _fold(self, env: int, _: Sealed) -> Settings | None:
        """The env's shorter settings, for the parent to keep. None if they stay as they are."""
        job, envs = self._context.job, self._envs
        settings, copy = job.settings[env], {}
        if not job.max_restarts:
            folded = shortened(settings, is_copied_whole=False)
        elif env not in envs.instances:
            return None
        else:
            # A replay needs the calls, and only a reset may show that the env needs a replay.
            may_drop_calls = not job.checkpoints or env in self._episodes.last
            instance, built = envs.instances[env], envs.origins[env]
            if (result := rebuilding.fold(env, instance, built, settings, may_drop_calls)) is None:
                return None
            folded, envs.copies[env] = result
            copy = {COPY_DATA: envs.copies[env]}
        settings.clear()  # A recorder holds this dict.
        settings.update(folded)
        return folded | copy

    def _save(self, env: int, broken: str | None, chunks: Chunks) -> Record:
        """`broken` says why the env must be reset before its next step, if it must."""
        context, envs, instance = self._context, self._envs, self._envs.instance(env)
        log = envs.runners[env].entries() if context.job.log_dir else b""
        problem, replayed = broken and f"it {broken}. Reset it first", False
        stack, settings = layers_of(instance), context.job.settings[env]
        copied, obstacle = layers.save_what_can_be(stack, envs.origins[env], chunks)
        if not obstacle:
            settings = shortened(settings, not any(saves_itself(type(each)) for each in stack))
        else:
            # An env that was rebuilt has no episode to lose, and its next follows from a seed.
            logged, rebuilt = env in envs.replayers, env in envs.fresh_seeds
            replayed = logged and not rebuilt and replaying.has_an_episode(log)
            unstarted = logged and env not in self._episodes.last
            if not (problem or replayed or unstarted or rebuilt):
                problem = f"{obstacle}. Pass checkpoints=True, or {_OWN_METHODS}"
        callers = () if context.in_worker else copied.drawn_from
        # Only the slice's own values go in here. The env's classes are known by name in `copied`.
        progress = {
            "episode": self._episodes.save(env),
            "seeds": envs.save_seeds(env),
            "settings": _pickled(settings),
            "generators": self._generators.save(env),
            "generator": replaying.generator_state(instance),
            "log": log,
            "arguments": envs.origins[env].arguments,
            "neighbours": context.ids,
            "caller's generators": refilling.global_states(callers),
        }
        packed = zlib.compress(dumps(progress), 1)
        return Record(self._identity(env, stack), copied, packed, replayed, problem)

    def _identity(self, env: int, stack: list[Env]) -> list[str]:
        """`layers.identity`, remembered for as long as the env has the same layers."""
        known, identity = self._identities.get(env, ([], []))
        if len(known) != len(stack) or any(a() is not b for a, b in zip(known, stack, strict=True)):
            identity = layers.identity(stack)
            with contextlib.suppress(TypeError):  # A layer that has only slots.
                self._identities[env] = [*map(weakref.ref, stack)], identity
        return identity

    def _check(self, received: _Received, env: int, _: Sealed) -> Misfit | None:
        """Read the env's record and keep it for `_load`, or say why it does not fit."""
        load, record = received.load, received.load.records[env]
        stack = layers_of(self._envs.instance(env))[record.added_layers :]
        built, models = self._envs.origins[env], self._models.get(env)
        if (own := self._identity(env, stack)) != record.identity:
            return Misfit(layers.difference(own, record.identity))
        if record.replayed and env not in self._envs.replayers:
            return Misfit("it is resumed by a replay, which needs checkpoints=True")
        try:
            progress = received.read_progress(record.progress)
            if reason := self._process_misfit(load, record.copied, progress):
                return Misfit(reason)
            restore = layers.prepare(stack, built, record.copied, received.reader, models=models)
        except Exception as error:
            return Misfit(f"its state cannot be read here ({type(error).__name__}: {error})")
        self._checked[env] = _Checked(received, progress, restore)
        if others := origin.differences(progress.get("arguments", {}), built.arguments):
            return Misfit(f"it has {'; '.join(others[:3])}", only_arguments=True)
        return None

    def _process_misfit(self, load: Load, copied: Pickled, progress: dict[str, Any]) -> str | None:
        """Why state that the saved env kept in its process cannot be loaded into this process."""
        ids, in_worker = self._context.ids, self._context.in_worker
        if copied.variables:
            kept = f"it keeps state in {', '.join(copied.variables[:3])}"
            if load.branching and len(ids) > 1:
                return f"{kept}, which all the envs of a process share. Give each env a worker"
            if not load.branching and progress["neighbours"] != ids:
                return f"{kept}, and shared it with other envs than now. Use as many workers"
        if load.branching or not copied.drawn_from:
            return None
        if progress["caller's generators"] if in_worker else progress["generators"]["states"]:
            where = "num_workers=0" if in_worker else "workers"
            return f"it draws from the global {copied.drawn_from[0]}, and was saved with {where}"
        return None

    def _load(self, env: int, _: Sealed) -> Loaded | None:
        """Put the checked record into the env. None says that the parent has nothing to learn."""
        received, progress, restore = self._checked.pop(env)
        load, record = received.load, received.load.records[env]
        envs, job, problem = self._envs, self._context.job, record.problem
        job.settings[env].clear()  # A recorder holds this dict.
        job.settings[env].update(progress["settings"])
        envs.load_seeds(env, *progress["seeds"])
        try:
            self._restore(env, progress, record.replayed and not problem, restore)
        except Exception as error:
            problem = problem or (
                f"it does not verify ({error}). Make it reproducible, as `vecenv check` "
                f"advises, or {_OWN_METHODS}"
            )
        self._generators.load(env, progress["generators"])
        if not load.branching:
            refilling.set_global_states(progress.get("caller's generators", {}))
        if load.branching and self._runs_only_gymnasium(env):
            self._models.setdefault(env, {})
        else:
            self._models.pop(env, None)
        if job.max_restarts:
            job.settings[env][COPY], envs.copies[env] = MARK, received.sealed
        if job.log_dir:
            envs.runners[env].restore(b"" if problem else progress["log"])
        self._episodes.load(env, progress["episode"], lost=bool(problem))
        if problem:  # Another seed for each checkpoint, or every resumption would replay one.
            envs.start_afresh(env, zlib.crc32(record.progress))
        self._results[env] = load.results.get(env)
        if not (problem or job.max_restarts):
            return None
        return Loaded(job.seeds.get(env), job.settings[env], problem)

    def _runs_only_gymnasium(self, env: int) -> bool:
        """Whether nothing but a call can change the env's models, which are slow to compare."""
        return self._context.in_worker and all(
            _is_gymnasiums(type(layer), self._envs.calls)
            and not any(map(callable, vars(layer).values()))
            for layer in layers_of(self._envs.instance(env))
        )

    def _restore(
        self, env: int, progress: dict[str, Any], replay: bool, restore: Callable[[], None]
    ) -> None:
        instance = self._envs.instance(env)
        try:
            for name, call in () if replay else progress["settings"].items():  # A log has its own.
                if not is_a_call(name):
                    function, arguments = unseal(call)
                    function(instance, *arguments)
            if replay:
                self._context.outbox.note_started(instance)
                found = self._envs.replayers[env].replay(progress["log"])
                observation = progress["episode"]["last"][0]
                replaying.verify(instance, found, observation, progress["generator"])
        finally:  # Whatever became of the episode, the wrappers keep their statistics.
            restore()

    def publish(self, env: int) -> None:
        """Write a loaded env's latest observation, and the result that a pool had queued."""
        try:
            self._episodes.publish(env, self._results.pop(env, None))
        except Exception as error:
            self._envs.fail(env, RESET, error)


@remembered
def _is_gymnasiums(cls: type, calls: int) -> bool:
    """Whether no method is the user's. `calls` expires the answer, as a call may patch a class."""
    files = (method.__code__.co_filename for _, method in methods_of(cls))
    return cls.__module__.startswith("gymnasium.") and all(
        file.startswith(_TRUSTED_FILES) for file in files
    )


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """A load makes many objects and then frees as many, so collecting meanwhile is wasted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _pickled(settings: Settings) -> Settings:
    """The settings as bytes, without the mark of an earlier copy."""
    return {
        name: dumps(call.value) if isinstance(call, Kept) else call
        for name, call in settings.items()
        if name != COPY
    }
