"""Saves a slice's envs, and loads them: by a copy, by a replay, or as the end of an episode."""

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from vecenv.pickling import Kept, Sealed, dumps, seal, unseal
from vecenv.shm.channel import ACTIVITY, CALL, RESET, activity
from vecenv.shm.failures import capture
from vecenv.shm.messages import Call
from vecenv.simulators import SIMULATORS
from vecenv.slices import replaying
from vecenv.slices.envs import Envs
from vecenv.slices.episodes import Episodes
from vecenv.slices.protocol import Context
from vecenv.slices.settings import COPY, COPY_DATA, MARK, Settings, is_a_call, latest_of_each_kind
from vecenv.storage import layers, origin, refilling
from vecenv.storage.attributes import layers_of
from vecenv.storage.checkpoint import Chunks, Load, Loaded, Misfit, Pickled, Record, Result
from vecenv.storage.reading import Reader

_OWN_METHODS = "give it state_dict() and load_state_dict()"
_KEPT_BYTES = 1 << 20


class _Sent:
    """A `Load`, with the work on it that its envs have in common."""

    def __init__(self, sealed: Sealed) -> None:
        self.sealed = sealed
        self.load: Load = unseal(sealed)
        self.reader = Reader(self.load.chunks)
        self.read_standing = functools.lru_cache(1)(lambda data: unseal(zlib.decompress(data)))


class _Checked(NamedTuple):
    sent: _Sent
    standing: dict[str, Any]
    restore: Callable[[], None]


class Resumer:
    """A load has three stages, so that a checkpoint that any env refuses changes none.

    `check` reads it, `load` puts it into the envs, and `publish` writes their results.
    """

    def __init__(self, context: Context, envs: Envs, episodes: Episodes) -> None:
        self._context, self._envs, self._episodes = context, envs, episodes
        self._generators = context.generators
        self._checked: dict[int, _Checked] = {}
        self._results: dict[int, Result | None] = {}
        self._branch: _Sent | None = None
        """The latest state from `set_state`, if it is small. A search often returns to it."""
        self._identities: dict[int, tuple[list[Any], list[str]]] = {}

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
        if message.purpose == "load":
            self._for_each(message, self._load)
            return
        self._checked.clear()
        # All the envs are sent one and the same `Load`, and a branch has one record for them all.
        sealed = next(iter(message.calls.values()))
        sent = self._branch if self._branch and self._branch.sealed == sealed else _Sent(sealed)
        is_small = sum(map(len, sent.load.chunks.values())) < _KEPT_BYTES
        self._for_each(message, functools.partial(self._check, sent))
        self._branch = sent if sent.load.branching and is_small else None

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

    def _copy(self, env: int, chunks: Chunks) -> tuple[Pickled, str | None]:
        """The layers that can be copied, and why another cannot."""
        stack, built = layers_of(self._envs.instance(env)), self._envs.origins[env]
        try:
            return layers.save(stack, built, chunks), None
        except Exception:
            obstacles = layers.obstacles(stack, built)
            copied = layers.save(stack, built, chunks, without=obstacles)
            return copied, f"it cannot be copied ({next(iter(obstacles.values()), '')})"

    def _fold(self, env: int, _: Sealed) -> Settings:
        settings = self._context.job.settings[env]
        folded, chunks = latest_of_each_kind(settings), Chunks()
        if self._context.job.max_restarts:
            copied, obstacle = self._copy(env, chunks)
            record = Record([], copied, b"", False, obstacle)
            self._envs.copies[env], folded[COPY] = seal(Load({env: record}, chunks, {})), MARK
        settings.clear()  # A recorder holds this dict.
        settings.update(folded)
        return folded | ({COPY_DATA: self._envs.copies[env]} if COPY in folded else {})

    def _save(self, env: int, broken: str | None, chunks: Chunks) -> Record:
        context, envs, instance = self._context, self._envs, self._envs.instance(env)
        log = envs.runners[env].entries() if context.job.log_dir else b""
        problem, replayed = broken and f"it {broken}. Reset it first", False
        copied, obstacle = self._copy(env, chunks)
        settings = context.job.settings[env]
        if obstacle:
            # One that was rebuilt has no episode to lose, and its next follows from a seed.
            logged, rebuilt = env in envs.replayers, env in envs.fresh_seeds
            replayed = logged and not rebuilt and replaying.has_an_episode(log)
            unstarted = logged and env not in self._episodes.last
            if not (problem or replayed or unstarted or rebuilt):
                problem = f"{obstacle}. Pass checkpoints=True, or {_OWN_METHODS}"
        callers = refilling.global_generators() if not context.in_worker else {}
        # Only the slice's own values go in here. The env's classes are known by name in `copied`.
        standing = {
            "episode": self._episodes.save(env),
            "seeds": envs.save_seeds(env),
            "settings": _pickled(settings if obstacle else latest_of_each_kind(settings)),
            "generators": self._generators.save(env),
            "generator": replaying.generator_state(instance),
            "log": log,
            "arguments": envs.origins[env].arguments,
            "neighbours": context.ids,
            "caller's generators": {
                name: refilling.contents_of(callers[name])
                for name in callers.keys() & copied.drawn_from
            },
        }
        packed = zlib.compress(dumps(standing), 1)
        return Record(self._identity(env, layers_of(instance)), copied, packed, replayed, problem)

    def _identity(self, env: int, stack: list[Any]) -> list[str]:
        known, identity = self._identities.get(env, ([], []))
        if len(known) != len(stack) or any(a() is not b for a, b in zip(known, stack, strict=True)):
            identity = layers.identity(stack)
            with contextlib.suppress(TypeError):  # A layer that has only slots.
                self._identities[env] = [*map(weakref.ref, stack)], identity
        return identity

    def _check(self, sent: _Sent, env: int, _: Sealed) -> Misfit | None:
        stack, built = layers_of(self._envs.instance(env)), self._envs.origins[env]
        load, record = sent.load, sent.load.records[env]
        if (own := self._identity(env, stack)) != record.identity:
            return Misfit(layers.difference(own, record.identity))
        if record.replayed and env not in self._envs.replayers:
            return Misfit("it is resumed by a replay, which needs checkpoints=True")
        try:
            standing = sent.read_standing(record.standing)
            if reason := self._process_misfit(load, record.copied, standing):
                return Misfit(reason)
            restore = layers.prepare(stack, built, record.copied, sent.reader)
        except Exception as error:
            return Misfit(f"its state cannot be read here ({type(error).__name__}: {error})")
        self._checked[env] = _Checked(sent, standing, restore)
        if others := origin.differences(standing.get("arguments", {}), built.arguments):
            return Misfit(f"it has {'; '.join(others[:3])}", only_arguments=True)
        return None

    def _process_misfit(self, load: Load, copied: Pickled, standing: dict[str, Any]) -> str | None:
        """What an env keeps in its process is exact only with the same envs beside it."""
        ids, in_worker = self._context.ids, self._context.in_worker
        if copied.shared:
            kept = f"it keeps state in {', '.join(copied.shared[:3])}"
            if load.branching and len(ids) > 1:
                return f"{kept}, which all the envs of a process share. Give each env a worker"
            if not load.branching and standing["neighbours"] != ids:
                return f"{kept}, and shared it with other envs than now. Use as many workers"
        if load.branching or not copied.drawn_from:
            return None
        if standing["caller's generators"] if in_worker else standing["generators"]["states"]:
            where = "num_workers=0" if in_worker else "workers"
            return f"it draws from the global {copied.drawn_from[0]}, and was saved with {where}"
        return None

    def _load(self, env: int, _: Sealed) -> Loaded:
        sent, standing, restore = self._checked.pop(env)
        load, record = sent.load, sent.load.records[env]
        envs, job, problem = self._envs, self._context.job, record.problem
        job.settings[env].clear()  # A recorder holds this dict.
        job.settings[env].update(standing["settings"])
        envs.load_seeds(env, *standing["seeds"])
        try:
            self._restore(env, standing, record.replayed and not problem, restore)
        except Exception as error:
            problem = problem or (
                f"it does not verify ({error}). Make it reproducible, as `vecenv check` "
                f"advises, or {_OWN_METHODS}"
            )
        self._generators.load(env, standing["generators"])
        for name, state in (
            () if load.branching else standing.get("caller's generators", {}).items()
        ):
            refilling.fill(refilling.global_generators()[name], state)
        if job.max_restarts:
            job.settings[env][COPY], envs.copies[env] = MARK, sent.sealed
        if job.log_dir:
            envs.runners[env].restore(b"" if problem else standing["log"])
        self._episodes.load(env, standing["episode"], lost=bool(problem))
        if problem:  # Another seed for each checkpoint, or every resumption would replay one.
            envs.start_afresh(env, zlib.crc32(record.standing))
        self._results[env] = load.results.get(env)
        return Loaded(job.seeds.get(env), job.settings[env], problem)

    def _restore(
        self, env: int, standing: dict[str, Any], replay: bool, restore: Callable[[], None]
    ) -> None:
        instance = self._envs.instance(env)
        try:
            for name, call in () if replay else standing["settings"].items():  # A log has its own.
                if not is_a_call(name):
                    function, arguments = unseal(call)
                    function(instance, *arguments)
            if replay:
                self._context.outbox.note_started(instance)
                found = self._envs.replayers[env].replay(standing["log"])
                observation = standing["episode"]["last"][0]
                replaying.verify(instance, found, observation, standing["generator"])
        finally:  # Whatever became of the episode, the wrappers keep their statistics.
            restore()

    def publish(self, env: int) -> None:
        try:
            self._episodes.publish(env, self._results.pop(env, None))
        except Exception as error:
            self._envs.fail(env, RESET, error)


def _pickled(settings: Settings) -> Settings:
    """Without the mark of an earlier copy, which the checkpoint's own replaces."""
    return {
        name: dumps(call.value) if isinstance(call, Kept) else call
        for name, call in settings.items()
        if name != COPY
    }
