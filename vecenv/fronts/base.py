"""What the public vector classes have in common: an engine, calls to its envs, and closing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode

from vecenv.engine.core import Calls, Engine
from vecenv.engine.ledger import Ledger
from vecenv.engine.local import open_backend
from vecenv.engine.orders import sealer
from vecenv.engine.protocol import Backend, EngineConfig, WorkerInfo
from vecenv.errors import VecEnvError
from vecenv.fronts import resuming
from vecenv.fronts.arguments import EnvChoice, options_for_each
from vecenv.fronts.forwarding import NotForwarded
from vecenv.fronts.mapping import map_items
from vecenv.monitor.stats import Stats
from vecenv.pickling import dumps, unseal
from vecenv.shm.results import Results
from vecenv.shm.widths import checked_ids
from vecenv.slices.settings import AUTORESET_OPTIONS, note
from vecenv.storage import checkpoint
from vecenv.validation import wait_seconds
from vecenv.workers.calls import call_or_read, kind_of, set_attr

if TYPE_CHECKING:
    from typing_extensions import Self

StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class Front:
    """The base of every class that puts an API on an `Engine`. A constructor calls `_start`."""

    closed = True  # Until it has started: Gymnasium 1.2's finalizer closes whatever is open.
    _saved_as: str
    """A checkpoint is loaded only by a class that has the same name here."""

    def _start(self, env_fns: Sequence[Callable], config: EngineConfig) -> None:
        self._engine = Engine(env_fns, config, self._open_backend)
        self.num_envs, self.closed = len(env_fns), False
        self._mode = config.autoreset_mode

    def _open_backend(
        self, env_fns: Sequence[Callable], config: EngineConfig, ledger: Ledger
    ) -> Backend:
        return open_backend(env_fns, config, ledger)

    @property
    def workers(self) -> list[WorkerInfo]:
        """Each worker's `pid`, `cpus`, `env_ids`, `kind`, `restarts`, and how it was started."""
        return self._engine.workers

    def stats(self) -> Stats:
        """Where the time has gone so far, by worker and by env."""
        self._require_open("stats")
        return self._engine.stats()

    @NotForwarded
    def state_dict(self, strict: bool = True) -> dict[str, Any]:
        """A checkpoint, from which `load_state_dict` goes on exactly. It holds only plain values.

        `vecenv.state_dict` also covers vector wrappers.

        Args:
            strict: Whether an env that cannot be saved is an error. With False it is logged, and
                on resuming its episode ends as a truncation.
        """
        return checkpoint.pack(self._save(strict))

    @NotForwarded
    def load_state_dict(self, state: Mapping[str, Any], strict: bool | None = None) -> Any:
        """Go on from a checkpoint of envs built alike, and return each env's latest observation.

        Loading runs code from the checkpoint, as unpickling does.

        Args:
            state: What `state_dict` returned. The number of workers may have differed.
            strict: Whether an env that cannot be resumed is an error. By default, as when saved.
        """
        content = checkpoint.unpack(state)
        if names := [name for name, _ in content["wrappers"]]:
            raise VecEnvError(
                f"The checkpoint also has the wrappers {', '.join(names)}. Put them round these "
                "envs, and call vecenv.load_state_dict(envs, state). Nothing was changed."
            )
        return self._load(content, strict)

    def _save(self, strict: bool) -> dict[str, Any]:
        """The content of a checkpoint with no wrappers."""
        self._make_way("state_dict")
        own = dumps(self._own_state())
        content = resuming.save(self._engine, bool(strict))
        return {**content, "front": own, "of": self._identity(), "wrappers": []}

    def _load(self, content: dict[str, Any], strict: bool | None) -> Any:
        self._make_way("load_state_dict")
        _require_alike("checkpoint", content["of"], self._identity())
        own = unseal(content["front"])
        results = resuming.load(
            self._engine, content, content["strict"] if strict is None else strict
        )
        return self._resume(own, results.observations)

    def _identity(self) -> dict[str, Any]:
        return {"class": self._saved_as, "number of envs": self.num_envs, **self._form_of_an_env}

    @functools.cached_property
    def _form_of_an_env(self) -> dict[str, Any]:
        described = self._engine.description
        spaces = described.single_observation_space, described.single_action_space
        return {
            "autoreset mode": self._mode.value,
            "shapes and dtypes": [resuming.form_of(space) for space in spaces],
        }

    def _own_state(self) -> dict[str, Any]:
        """The part of a checkpoint that is this object's own, and not its envs'."""
        return {"generators": [each.bit_generator.state for each in self._generators()]}

    def _resume(self, own: dict[str, Any], observations: Any) -> Any:
        """Take back `_own_state`, and return the observations in this class's form."""
        for generator, state in zip(self._generators(), own["generators"], strict=False):
            generator.bit_generator.state = state
        return observations

    def _generators(self) -> list[np.random.Generator]:
        """The action spaces' random generators, with which trainers explore."""
        spaces = (getattr(self, name, None) for name in ("action_space", "single_action_space"))
        return [
            each
            for space in spaces
            if isinstance(space, Space)
            for each in resuming.generators_of(space)
        ]

    def _run(self, method: str, calls: Calls, setting: str | None = None) -> list[Any]:
        """Run each env's call and wait for the values. `method` is the name for errors."""
        self._make_way(method)
        reads = setting or method == "get_attr" or not calls
        self._engine.call(calls, setting, None if reads else kind_of(*next(iter(calls.values()))))
        self._engine.wait()
        return self._engine.collect_call()

    def _make_way(self, method: str) -> None:
        """Raise if `method` may not run now, or finish the pending work that is in its way."""
        self._require_open(method)

    def _require_open(self, method: str) -> None:
        if self.closed:
            raise ClosedEnvironmentError(f"{method}() was called after close().")

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the envs and end the workers, whatever state they are in.

        Workers that outlast their time are terminated, with a warning, and a second later killed.

        Args:
            timeout: The seconds that all envs together have to close. By default each env has
                three, and up to ten minutes while it keeps working.
            terminate: Whether to terminate the workers without that wait.
        """
        if self.closed:
            return
        timeout = None if timeout is None else wait_seconds(timeout)
        try:
            self.close_extras(timeout=timeout, terminate=terminate)
        except BaseException:  # Such as Ctrl-C, which may have come before anything was ended.
            self._engine.close(0)
            self.closed = True
            raise
        self.closed = True

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        self._engine.close(0 if terminate else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _require_alike(what: str, saved: dict[str, Any], own: dict[str, Any]) -> None:
    for name, value in own.items():
        if saved.get(name) != value:
            raise VecEnvError(
                f"The {what} is of other envs: it has the {name} {saved.get(name)}, and these "
                f"have {value}. Nothing was changed."
            )


class BranchingFront(Front):
    """Adds the calls that put one env's state into others."""

    def get_state(self, env_id: int) -> dict[str, Any]:
        """One env's state, with its wrappers, its generators and any autoreset that is due.

        The state holds only plain values, and can be used any number of times.
        """
        if np.ndim(env_id) or env_id is None:
            raise TypeError(f"get_state() needs the id of one env; found {env_id!r}.")
        (env,) = self._chosen(env_id)
        self._require_no_step("get_state")
        content = resuming.save_one(self._engine, env)
        return checkpoint.pack({**content, "of": self._form_of_an_env}, checkpoint.ENV_FORMAT)

    @NotForwarded
    def set_state(self, state: Mapping[str, Any], env_id: EnvChoice = None) -> Any:
        """Give all or chosen envs a state from `get_state`, and return all the envs' observations.

        A state of another kind of env is refused, and changes nothing. In a `Pool`, the chosen envs
        drop what they have in flight, and are then the caller's. This runs code from the state, as
        unpickling does.

        Args:
            state: What `get_state` returned.
            env_id: The envs that get the state. By default, all.
        """
        envs = sorted(set(self._chosen(env_id)))
        content = checkpoint.unpack(state, checkpoint.ENV_FORMAT)
        _require_alike("state", content["of"], self._form_of_an_env)
        self._require_no_step("set_state")
        return self._branched(resuming.load_into(self._engine, content, envs))

    def _require_no_step(self, method: str) -> None:
        """`_make_way`, for a call that the results of a pending step would not survive."""
        self._make_way(method)

    def _branched(self, results: Results) -> Any:
        """The observations in this class's form."""
        return self._resume(self._own_state(), results.observations)

    def _chosen(self, env_id: EnvChoice) -> Sequence[int]:
        if env_id is None:
            return range(self.num_envs)
        return checked_ids(env_id, self.num_envs).tolist()


class GymnasiumFront(BranchingFront):
    """Adds the attributes and calls of Gymnasium's vector envs."""

    def _start(self, env_fns: Sequence[Callable], config: EngineConfig) -> None:
        super()._start(env_fns, config)
        self.autoreset_mode = config.autoreset_mode
        described = self._engine.description
        self.single_observation_space = described.single_observation_space
        self.single_action_space = described.single_action_space
        self.metadata = {**described.metadata, "autoreset_mode": config.autoreset_mode}
        self.render_mode = described.render_mode

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call the method `name` of every env, or read the attribute if it is not callable.

        Returns:
            One value for each env.
        """
        return self.call_at(None, name, *args, **kwargs)

    def call_at(
        self, env_id: EnvChoice, name: str, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`call`, for the envs in `env_id`. Returns one value for each, in that order."""
        return tuple(self._run("call", self._calls(env_id, name, args, kwargs)))

    def get_attr(self, name: str, env_id: EnvChoice = None) -> tuple[Any, ...]:
        """Read an attribute of all or chosen envs. As in Gymnasium, a method is called.

        Args:
            name: The attribute, which is looked up through each env's wrappers.
            env_id: The envs to ask. By default, all.

        Returns:
            One value for each of those envs, in their order.
        """
        return tuple(self._run("get_attr", self._calls(env_id, name, (), {})))

    def set_attr(self, name: str, values: Any, env_id: EnvChoice = None) -> None:
        """Set an attribute of all or chosen envs.

        Args:
            name: The attribute, which is looked up through each env's wrappers.
            values: A list or tuple with one value for each env, or anything else for them all.
            env_id: The envs to change. By default, all.
        """
        envs = self._chosen(env_id)
        if not isinstance(values, list | tuple):
            calls = dict.fromkeys(envs, (set_attr, (name, values)))
        elif len(values) == len(envs):
            calls = {env: (set_attr, (name, v)) for env, v in zip(envs, values, strict=True)}
        else:
            raise ValueError(
                f"A list or tuple needs one value for each of {len(envs)} envs; found "
                f"{len(values)}. To give them all the same list, repeat it."
            )
        self._run("set_attr", calls, setting=name)

    def apply(self, function: Callable, /, *args: Any, env_id: EnvChoice = None) -> tuple[Any, ...]:
        """Run `function(env, *args)` on all or chosen envs, in their workers.

        With `on_failure="restart"`, the function may be run again on an env that is rebuilt.

        Args:
            function: Takes an env with its wrappers, and then `args`.
            *args: The same for every env.
            env_id: The envs to run it on. By default, all.

        Returns:
            What the function returned for each of those envs, in their order.
        """
        if not callable(function):
            raise TypeError(f"apply() needs a function of an env; found {function!r}.")
        return tuple(self._run("apply", dict.fromkeys(self._chosen(env_id), (function, args))))

    def map(
        self, function: Callable[[Any, Any], Any], items: Iterable[Any], progress: bool = False
    ) -> list[Any]:
        """Run `function(env, item)` for each item, on an env of whichever worker is free.

        Reset the envs before you step them again. With `on_failure="restart"`, an item whose worker
        is lost is run again.

        Args:
            function: Takes an env with its wrappers, in whatever state an earlier item left it, and
                an item. It usually begins with `env.reset(seed=...)`.
            items: Any iterable, which is read as the workers become free.
            progress: Whether to show a progress bar.

        Returns:
            What the function returned for each item, in their order.
        """
        self._make_way("map")
        return map_items(self._engine, function, items, progress)

    def set_autoreset_options(self, options: Any, env_id: EnvChoice = None) -> None:
        """Give `options` to the automatic resets of all or chosen envs, from now on.

        Args:
            options: A dict, None for no options, or a list with one of those for each env.
            env_id: The envs that get them. By default, all.
        """
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise ValueError("Autoreset is disabled, so pass the options to each reset instead.")
        envs, seal = self._chosen(env_id), sealer("The options")
        each = options_for_each(options, len(envs))
        calls = {env: (note, (seal(own),)) for env, own in zip(envs, each, strict=True)}
        self._run("set_autoreset_options", calls, setting=AUTORESET_OPTIONS)

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self.call("render")

    def _present(self, result: StepResult) -> Any:
        """A subclass may put results in another form here, before they are acknowledged."""
        return result

    def _calls(self, env_id: EnvChoice, name: str, args: tuple, kwargs: dict[str, Any]) -> Calls:
        if name in ("reset", "step", "close"):
            raise ValueError(f"call({name!r}) would bypass the vector env; use its own {name}().")
        return dict.fromkeys(self._chosen(env_id), (call_or_read, (name, args, kwargs)))
