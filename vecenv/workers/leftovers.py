"""Files that simulators create, and remove only when they are closed in good order."""

from __future__ import annotations

import contextlib
import glob
import os
import sys
from collections.abc import Iterable
from typing import Any

import psutil

from vecenv import system


def vizdoom_files(process: psutil.Process) -> list[str]:
    """The shared memory of a ViZDoom engine, if that is what the process is."""
    with contextlib.suppress(psutil.Error, ValueError, IndexError):
        words = process.cmdline()
        instance = words[words.index("+viz_instance_id") + 1]
        if system.SHM_DIR and instance.isalnum():
            return [
                f"{system.SHM_DIR}/ViZDoom{kind}{instance}" for kind in ("SM", "MQCtr", "MQDoom")
            ]
    return []


def stillborn_vizdoom_files(since: float) -> list[str]:
    """The queues of engines that died while starting, after `since`, and took their owner along.

    No process is left to tell their names, so they are known by having no user and no screen.
    """
    prefix, paths = f"{system.SHM_DIR}/ViZDoom", []
    for path in glob.glob(f"{prefix}MQ*") if system.SHM_DIR else ():
        instance = path.removeprefix(f"{prefix}MQCtr").removeprefix(f"{prefix}MQDoom")
        with contextlib.suppress(OSError):
            status = os.stat(path)
            # A process's starting time is only good to a second.
            recent = status.st_uid == os.geteuid() and status.st_ctime > since - 1
            if recent and not os.path.exists(f"{prefix}SM{instance}") and system.is_unused(path):
                paths.append(path)
    return paths


def of_envs(envs: Iterable[Any]) -> list[str]:
    """What these envs and this process's engines would leave behind if it were killed now."""
    paths = []
    if "vizdoom" in sys.modules and system.may_have_children():
        paths += [path for child in psutil.Process().children() for path in vizdoom_files(child)]
    if "nle" in sys.modules:
        for env in envs:
            game = getattr(getattr(env, "unwrapped", None), "nethack", None)
            folder = getattr(getattr(game, "_tempdir", None), "name", None)
            paths += [folder] if isinstance(folder, str) else []
    return paths


class _ViZDoomFolder:
    """An import hook that finds nothing, and only makes the folder."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name == "vizdoom":
            with contextlib.suppress(OSError):
                os.makedirs("_vizdoom", exist_ok=True)


def prepare_for_vizdoom() -> None:
    """Make `./_vizdoom` as soon as ViZDoom is imported.

    Each engine makes it if it is missing, and the loser of a race between two exits.
    """
    if "vizdoom" in sys.modules:
        _ViZDoomFolder.find_spec("vizdoom")
    else:
        sys.meta_path.insert(0, _ViZDoomFolder)
