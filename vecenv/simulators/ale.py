"""The Arcade Learning Environment.

A cloned state lacks two things that the next frames depend on, and neither can be read: the last
action, which sticky actions repeat, and where the video chip had got to with each sprite. Playing
from the state sets both. So a save plays a few frames ahead, and finds by trial what makes a
restored emulator do the same. It does so in a fork, since those frames cannot be taken back.
"""

import contextlib
import math
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from vecenv.simulators.base import Simulator
from vecenv.system.processes import run_in_a_fork

_UNLIKELY = 1e-6  # That all the frames played ahead repeat the last action.
_NOOP = 0


class ALE(Simulator):
    def __init__(self) -> None:
        self._probed: dict[int, bytes] = {}
        """What `_find_last_action` gave, by the id of each emulator that is being saved."""

    def registrar(self, env_id: str) -> tuple[str, str] | None:
        is_ours = env_id.startswith("ALE/") or "NoFrameskip" in env_id
        return ("ale_py", "atari") if is_ours else None

    def save_state(self, core: Any) -> dict[str, Any]:
        """The emulator's state, since sticky actions draw from a generator inside it."""
        if not hasattr(getattr(core, "ale", None), "cloneState"):
            return {}
        return {"emulator": core.ale.cloneState(include_rng=True)}

    def load_state(self, core: Any, state: dict[str, Any]) -> None:
        if "emulator" in state:
            core.ale.restoreState(state["emulator"])

    def native_types(self) -> tuple[type, ...]:
        return (sys.modules["ale_py"].ALEInterface,) if "ale_py" in sys.modules else ()

    @contextlib.contextmanager
    def saving(self, cores: Sequence[Any]) -> Iterator[None]:
        """Probe all the emulators in one fork, which costs more than the frames played in it."""
        held = (getattr(core, "ale", None) for core in cores)
        emulators = [each for each in held if isinstance(each, self.native_types())]
        try:
            with contextlib.suppress(OSError):  # Each env then tries by itself, and is named.
                if emulators:
                    lines = run_in_a_fork(lambda: b"\n".join(map(_find_last_action, emulators)))
                    self._probed.update(zip(map(id, emulators), lines.split(b"\n"), strict=False))
            yield
        finally:
            for emulator in emulators:
                self._probed.pop(id(emulator), None)

    def save_native(self, native: Any) -> Any:
        found = self._probed.get(id(native)) or run_in_a_fork(lambda: _find_last_action(native))
        if not found:
            raise ValueError("no restored emulator plays the next frames as this one does")
        return native.cloneState(include_rng=True), *map(int, found.split())

    def load_native(self, native: Any, decoded: Any, held: dict[str, Any]) -> None:
        cloned, last_action, future = decoded
        _restore(native, cloned, last_action)
        if _play_ahead(native) != future:
            raise ValueError("the restored emulator plays other frames than the saved one")
        _restore(native, cloned, last_action)


def _find_last_action(ale: Any) -> bytes:
    """The last action and a checksum of the next frames, as text, or empty bytes if none fits.

    This plays on the emulator, so call it only in a fork.
    """
    state = ale.cloneState(include_rng=True)
    future = _play_ahead(ale)
    for action in dict.fromkeys([_NOOP, *(each.value for each in ale.getLegalActionSet())]):
        _restore(ale, state, action)
        if _play_ahead(ale) == future:
            return b"%d %d" % (action, future)
    return b""


def _restore(ale: Any, state: object, last_action: int) -> None:
    # Enough frames for the action to stick, and then one to leave the sprites nearly as they were.
    for frames in (_frames_to_stick(ale), 1):
        ale.restoreState(state)
        for _ in range(frames):
            ale.act(last_action)
    ale.restoreState(state)


def _play_ahead(ale: Any) -> int:
    """A checksum of the next frames."""
    checksum = 0
    for _ in range(_frames_to_stick(ale) + 2):
        ale.act(_NOOP)
        checksum = zlib.crc32(ale.getRAM(), checksum)
        if not ale.game_over():  # After that nothing is drawn, and the screen is any old one.
            checksum = zlib.crc32(ale.getScreen(), checksum)
    return checksum


def _frames_to_stick(ale: Any) -> int:
    repeat = ale.getFloat("repeat_action_probability")
    return math.ceil(math.log(_UNLIKELY, repeat)) if 0 < repeat < 1 else 0
