"""Checkpoints of a vector env together with the vector wrappers round it."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from vecenv.errors import VecEnvError
from vecenv.fronts.base import Front
from vecenv.fronts.forwarding import NotForwarded
from vecenv.fronts.latest import latest_observations
from vecenv.pickling import unseal
from vecenv.storage import checkpoint, layers, origin, refilling
from vecenv.storage.attributes import fields_of
from vecenv.storage.checkpoint import Chunks
from vecenv.storage.paths import paths_of
from vecenv.storage.reading import Reader

# These keep only what a run can do without, so a checkpoint of the bare envs loads under them.
_VIEWS = frozenset({"AgentVecEnv", "AgentVectorEnv", "LegacyAutoreset"})
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "vecenv.")


def state_dict(envs: Any, strict: bool = True) -> dict[str, Any]:
    """A checkpoint of vecenv's envs and of all the vector wrappers round them.

    Args:
        envs: The outermost wrapper, of Gymnasium's, SB3's, vecenv's or your own, or the bare envs.
        strict: With False, an env that cannot be saved is logged and not an error, and on resuming
            its episode ends as a truncation. A wrapper that cannot be saved is always an error.

    Returns:
        A dict of plain values, which `pickle` or `torch.save` can store.
    """
    stack = _stack_of(envs)
    content, innermost = stack[-1]._save(strict), [len(stack) - 1]
    if len(stack) > 1:
        built, chunks = _origin_of(stack), Chunks()
        try:
            copied = layers.save(stack, built, chunks, without=innermost)
        except Exception as error:
            why = next(
                iter(layers.obstacles(stack, built, without=innermost).values()), repr(error)
            )
            raise VecEnvError(
                f"A vector wrapper cannot be saved ({why}). Give it state_dict() and "
                "load_state_dict(state), for its own state."
            ) from error
        content["wrappers"] = [(type(each).__name__, None) for each in reversed(stack[:-1])]
        content["stack"] = layers.identity(stack[:-1]), built.arguments, copied, chunks
        content["generators"] = refilling.global_states(copied.drawn_from)
    return checkpoint.pack(content)


def load_state_dict(envs: Any, state: Mapping[str, Any], strict: bool | None = None) -> Any:
    """Go on from a checkpoint, in place of a reset. This runs its code, as unpickling does.

    Args:
        envs: Envs and wrappers that were built as the saved ones were, on any number of workers.
        state: What `state_dict` returned. If it is damaged or of other envs, nothing changes.
        strict: As for `state_dict`, and by default what that was given.

    Returns:
        The observations that the outermost wrapper last returned. If a wrapper of your own makes
        them from earlier ones and does not keep them, this is None, and a warning is logged.
    """
    stack, content = _stack_of(envs), checkpoint.unpack(state)
    wrappers, saved = stack[:-1], [name for name, _ in reversed(content["wrappers"])]
    names = [type(each).__name__ for each in wrappers]
    if names != saved and (saved or not _VIEWS.issuperset(names)):
        _refuse(layers.difference(names, saved))
    prepare = _prepare if "stack" in content else _prepare_version_1
    restore = prepare(stack, content)
    observations = stack[-1]._load(content, strict)
    restore()
    refilling.set_global_states(content.get("generators", {}))
    return latest_observations(stack, observations, lambda: prepare(stack, content)())


class SavesItsStack:
    """Gives vecenv's own vector wrappers the two functions above as methods."""

    @NotForwarded
    def state_dict(self, strict: bool = True) -> dict[str, Any]:
        """`vecenv.state_dict` of this wrapper and all that is in it."""
        return state_dict(self, strict)

    @NotForwarded
    def load_state_dict(self, state: Mapping[str, Any], strict: bool | None = None) -> Any:
        """`vecenv.load_state_dict` of this wrapper and all that is in it."""
        return load_state_dict(self, state, strict)


def _prepare(stack: list[Any], content: dict[str, Any]) -> Callable[[], object]:
    """Check the wrappers' part of a checkpoint, and return a function that loads it."""
    identity, arguments, copied, chunks = content["stack"]
    built = _origin_of(stack)
    if (own := layers.identity(stack[:-1])) != identity:
        _refuse(layers.difference(own, identity))
    if others := origin.differences(arguments, built.arguments):
        _refuse(f"it has {'; '.join(others)}")
    try:
        return layers.prepare(stack, built, copied, Reader(chunks))
    except Exception as error:
        _refuse(f"its wrappers' state cannot be read here ({type(error).__name__}: {error})")


def _prepare_version_1(stack: list[Any], content: dict[str, Any]) -> Callable[[], object]:
    """Version 1 held only vecenv's Pool wrappers, each as a pickle of its attributes."""
    saved = [unseal(own) for _, own in reversed(content["wrappers"])]
    return lambda: [vars(each).update(own) for each, own in zip(stack, saved, strict=False)]


def _refuse(reason: str) -> NoReturn:
    raise VecEnvError(f"The checkpoint is of another stack: {reason}. Nothing was changed.")


def _origin_of(stack: list[Any]) -> origin.Origin:
    """The wrappers' arguments and paths as they are now, since nobody saw them being built.

    Only the numbers of libraries' wrappers count as arguments. A script may change those of its
    own wrapper as it goes, or a flag such as `training`.
    """
    known = [k for k, each in enumerate(stack[:-1]) if type(each).__module__.startswith(_LIBRARIES)]
    numbers = {k: text for k, text in origin.arguments_of(stack, known) if text[-1].isdigit()}
    return origin.Origin(numbers, paths_of(stack[:-1]), is_shared=True)


def _stack_of(envs: object) -> list[Any]:
    """The wrappers from the outside in, and then vecenv's own vector env."""
    if stack := _way_in(envs, set()):
        return stack
    raise TypeError(
        f"A checkpoint needs vecenv's envs, bare or in vector wrappers; found {envs!r:.200}. Build "
        "them with vecenv, which takes num_workers=0 in place of a SyncVectorEnv or a DummyVecEnv."
    )


def _way_in(layer: object, outer: set[int]) -> list[Any]:
    """The longest chain of layers to a vector env, since a wrapper may also hold a deeper one."""
    if isinstance(layer, Front):
        return [layer]
    held = fields_of(layer)
    named = [held[name] for name in ("env", "venv", "pool") if name in held]
    inner = (each for each in named or held.values() if hasattr(type(each), "step"))
    ways = [_way_in(each, outer | {id(layer)}) for each in inner if id(each) not in outer]
    way = max(ways, key=len, default=[])
    return [layer, *way] if way else []
