"""The interface behind which each simulator's needs sit."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import psutil


class Simulator:
    """The hooks of one simulator. Each is called for every env, and ignores other simulators'.

    A *core* is an unwrapped env. A *native* is one of the simulator's own objects, such as an
    `MjData`, which a checkpoint cannot simply pickle.
    """

    device_variable: str | None = None
    """The environment variable from which the simulator takes the number of its GPU."""

    def registrar(self, env_id: str) -> tuple[str, str] | None:
        """For an id of this simulator: the module that registers it, and the extra to install."""
        return None

    def before_construction(self) -> None:
        """Runs once in a worker, before any env is built."""

    def after_construction(self, in_worker: bool) -> None:
        """Runs after each env is built. Outside a worker, the process is the user's."""

    def files_of_envs(self, envs: Sequence[Any]) -> list[str]:
        """The files that these new envs would leave behind if this process died now."""
        return []

    def files_of_process(self, process: "psutil.Process") -> list[str]:
        """The files that a worker's descendant would leave behind if it were killed."""
        return []

    def save_state(self, core: Any) -> dict[str, Any]:
        """What an unwrapped env carries into its next episode, besides `np_random`."""
        return {}

    def load_state(self, core: Any, state: dict[str, Any]) -> None:
        """Put back what `save_state` gave. `state` has other simulators' keys too."""

    def native_types(self) -> tuple[type, ...]:
        """The classes of the natives, if the simulator has been imported."""
        return ()

    def saving(self, cores: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """Surrounds the saving of these unwrapped envs, for work that is cheaper done for all."""
        return contextlib.nullcontext()

    def save_native(self, native: Any) -> Any:
        """All the state of a native, which must be left unchanged."""

    def held_by(self, native: Any) -> dict[str, Any]:
        """By name, the other natives that a native refers to."""
        return {}

    def decode(self, cls: type, state: object) -> object:
        """What `save_native` gave, in a form that any number of envs can then be loaded from."""
        return state

    def is_model(self, decoded: Any) -> bool:
        """Whether a decoded state is a model's, which no env of Gymnasium's own ever changes."""
        return False

    def native_for(self, own: Any, decoded: Any, held: dict[str, Any]) -> object:
        """The native to load into: the new env's `own`, which may be None, or else a new one."""
        return own

    def load_native(self, native: Any, decoded: Any, held: dict[str, Any]) -> None:
        """Load a state into a native. Raises if it would not go on just as the saved one did."""

    def arrays_of(self, native: Any) -> dict[str, Any]:
        """By attribute, the arrays of a native, of which an env may hold views."""
        return {}

    def drawing_attributes(self, layer: object) -> list[str]:
        """The attributes of an env that only `render` needs, and makes when they are None."""
        return []

    def seeding_advice(self, core: Any) -> str | None:
        """What makes an unwrapped env reproducible, if `reset(seed=)` is known not to."""
        return None
