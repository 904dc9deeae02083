"""ViZDoom, whose engine is a child process with three files in shared memory."""

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vecenv.simulators.base import Simulator
from vecenv.system.files import SHM_DIR
from vecenv.system.processes import may_have_children

if TYPE_CHECKING:  # Only workers that run ViZDoom import it.
    import psutil

_PREFIX = f"{SHM_DIR}/ViZDoom"


class ViZDoom(Simulator):
    def registrar(self, env_id: str) -> tuple[str, str] | None:
        return ("vizdoom.gymnasium_wrapper", "vizdoom") if env_id.startswith("Vizdoom") else None

    def before_construction(self) -> None:
        """Make `./_vizdoom` as soon as ViZDoom is imported.

        Each engine makes it if it is missing, and the loser of a race between two exits.
        """
        if "vizdoom" in sys.modules:
            _FolderMaker.find_spec("vizdoom")
        else:
            sys.meta_path.insert(0, _FolderMaker)

    def files_of_envs(self, envs: Sequence[Any]) -> list[str]:
        if "vizdoom" not in sys.modules or not may_have_children():
            return []
        import psutil

        engines = psutil.Process().children()
        return [path for engine in engines for path in self.files_of_process(engine)]

    def files_of_process(self, process: "psutil.Process") -> list[str]:
        import psutil

        with contextlib.suppress(psutil.Error, ValueError, IndexError):
            words = process.cmdline()
            instance = words[words.index("+viz_instance_id") + 1]
            if SHM_DIR and instance.isalnum():
                return [f"{_PREFIX}{kind}{instance}" for kind in ("SM", "MQCtr", "MQDoom")]
        return []

    def load_state(self, core: Any, state: dict[str, Any]) -> None:
        """Stop a `DoomEnv`'s engine, which seeds its episodes from a generator we cannot set.

        Stopping it makes the replay of a later episode fail to verify, where it might have passed
        on a first screen that looks the same and then gone another way.
        """
        if hasattr(core, "_start_engine"):
            core.game.close()


class _FolderMaker:
    """An import hook that finds nothing, and only makes the folder."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "vizdoom":
            with contextlib.suppress(OSError):
                os.makedirs("_vizdoom", exist_ok=True)
