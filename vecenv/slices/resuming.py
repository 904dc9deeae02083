"""Saves a slice's envs, and loads them: by a copy, by a replay, or as the end of an episode."""

import contextlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any

from vecenv.pickling import Kept, Sealed, dumps, seal, unseal
from vecenv.shm.channel import ACTIVITY, CALL, RESET, activity
from vecenv.shm.failures import capture
from vecenv.shm.messages import Call
from vecenv.simulators import SIMULATORS
from vecenv.slices import replaying
from vecenv.slices.envs import Envs
from vecenv.slices.episodes import Episodes
from vecenv.slices.protocol import Context
from vecenv.storage import layers
from vecenv.storage.checkpoint import Chunks, Load, Loaded, Record, Result
from vecenv.storage.parts import layers_of

_OWN_METHODS = "give it state_dict() and load_state_dict()"


class Resumer:
    """A load has three stages, so that a checkpoint that any env refuses changes none.

    `check` reads it, `load` puts it into the envs, and `publish` writes their results.
    """

    def __init__(self, context: Context, envs: Envs, episodes: Episodes) -> None:
        self._context, self._envs, self._episodes = context, envs, episodes
        self._generators = context.generators
        self._checked: dict[int, tuple[Load, Any, Callable[[], None]]] = {}
        self._results: dict[int, Result | None] = {}

    def save(self, message: Call) -> None:
        """Each env returns its `Record`, and the chunks that no env before it has."""
        chunks: Chunks = {}

        def save_one(env: int, broken: str | None) -> tuple[Record, Chunks]:
            known = len(chunks)
            record = self._save(env, broken, chunks)
            return record, dict([*chunks.items()][known:])

        cores = [layers_of(instance)[-1] for instance in self._envs.instances.values()]
        with contextlib.ExitStack() as stack:
            for simulator in SIMULATORS:
                stack.enter_context(simulator.saving(cores))
            self._for_each(message, save_one)

    def load(self, message: Call) -> None:
        self._for_each(message, self._check if message.purpose == "check" else self._load)

    def _for_each(self, message: Call, function: Callable[[int, Any], Any]) -> None:
        context, reply = self._context, self._context.outbox.open()
        sealer: Callable[[Any], Sealed] = seal if context.in_worker else Kept
        for env, content in message.calls.items():
            context.words[ACTIVITY] = activity(CALL, env)
            self._generators.enter(env)
            try:
                reply.returns[env] = sealer(function(env, unseal(content)))
            except Exception as error:
                reply.failures.append(capture(env, message.purpose, error, sealer))

    def _save(self, env: int, broken: str | None, chunks: Chunks) -> Record:
        envs, instance = self._envs, self._envs.instance(env)
        log = envs.runners[env].entries() if self._context.job.log_dir else b""
        problem, replayed = broken and f"it {broken}. Reset it first", False
        remedy = f"Pass checkpoints=True, or {_OWN_METHODS}"
        if log is None:
            log, remedy = b"", "The log of its episode was removed: save again after its next reset"
        try:
            copied = layers.save(instance, chunks)
        except Exception:
            obstacles = layers.obstacles(instance)
            copied = layers.save(instance, chunks, without=obstacles)
            # One that was rebuilt has no episode to lose, and its next follows from a seed.
            logged, rebuilt = env in envs.replayers, env in envs.fresh_seeds
            replayed = logged and not rebuilt and replaying.has_an_episode(log)
            unstarted = logged and env not in self._episodes.last
            if not (problem or replayed or unstarted or rebuilt):
                why = next(iter(obstacles.values()), "")
                problem = f"it cannot be copied ({why}). {remedy}"
        settings = {
            name: dumps(call.value) if isinstance(call, Kept) else call
            for name, call in self._context.job.settings[env].items()
        }
        # Only the slice's own values go in here. The env's classes are known by name in `copied`.
        standing = {
            "episode": self._episodes.save(env),
            "seeds": envs.save_seeds(env),
            "settings": settings,
            "generators": self._generators.save(env),
            "generator": replaying.generator_state(instance),
            "log": log,
        }
        packed = zlib.compress(dumps(standing), 1)
        return Record(layers.identity(instance), copied, packed, replayed, problem)

    def _check(self, env: int, load: Load) -> str | None:
        """Returns why the checkpoint does not fit this env, if it does not."""
        instance, record = self._envs.instance(env), load.record
        if (own := layers.identity(instance)) != record.identity:
            ours, theirs = (
                [layer for layer in one if layer not in other] or one
                for one, other in ((own, record.identity), (record.identity, own))
            )
            return f"it has {', '.join(ours)} where the saved one had {', '.join(theirs)}"
        if record.replayed and env not in self._envs.replayers:
            return "it is resumed by a replay, which needs checkpoints=True"
        try:
            restore = layers.prepare(instance, record.copied, load.chunks)
            standing = pickle.loads(zlib.decompress(record.standing))
        except Exception as error:
            return f"its state cannot be read here ({type(error).__name__}: {error})"
        self._checked[env] = load, standing, restore
        return None

    def _load(self, env: int, _: None) -> Loaded:
        load, standing, restore = self._checked.pop(env)
        envs, job, problem = self._envs, self._context.job, load.record.problem
        job.settings[env].clear()  # A recorder holds this dict.
        job.settings[env].update(standing["settings"])
        envs.load_seeds(env, *standing["seeds"])
        try:
            self._restore(env, standing, load.record.replayed and not problem, restore)
        except Exception as error:
            problem = problem or (
                f"it does not verify ({error}). Make it reproducible, as `vecenv check` "
                f"advises, or {_OWN_METHODS}"
            )
        self._generators.load(env, standing["generators"])
        if job.log_dir:
            envs.runners[env].restore(b"" if problem else standing["log"])
        self._episodes.load(env, standing["episode"], lost=bool(problem))
        if problem:  # Another seed for each checkpoint, or every resumption would replay one.
            envs.start_afresh(env, zlib.crc32(load.record.standing))
        self._results[env] = load.result
        return Loaded(job.seeds.get(env), job.settings[env], problem)

    def _restore(
        self, env: int, standing: dict[str, Any], replay: bool, restore: Callable[[], None]
    ) -> None:
        instance = self._envs.instance(env)
        try:
            for call in () if replay else standing["settings"].values():  # A log has its own.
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
