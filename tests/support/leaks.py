"""Finds what a test left behind."""

import contextlib
import os
import tempfile
import time

import psutil

WINDOWS = os.name == "nt"
VARIABLE = "VECENV_TEST"
# These last until exit, by multiprocessing's design.
HELPERS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")
# Added to each upper bound on time, so that a hang breaks it and a slow machine does not.
# `make test-slow` also holds the bounds themselves, while nothing else runs.
SLACK = float(os.environ.get("VECENV_TEST_SLACK", 30))


def eventually(condition, seconds=5.0):
    deadline = time.monotonic() + seconds + SLACK
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descriptors():
    found = set()
    for fd in () if WINDOWS else os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{fd}") + f" (fd {fd})")
    return found


def _files():
    """Windows frees shared memory by itself, but has scratch files on disk."""
    if WINDOWS:
        return {name for name in os.listdir(tempfile.gettempdir()) if name.startswith("vecenv")}
    return set(os.listdir("/dev/shm"))


def _is_helper(process):
    is_own_child = process.ppid() == os.getpid()
    return is_own_child and any(helper in " ".join(process.cmdline()) for helper in HELPERS)


def _mapped_inodes(pids):
    """The shared files that these processes have mapped, by inode: semaphores are renamed."""
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps") as maps:
            inodes |= {int(line.split()[4]) for line in maps if " /dev/shm/" in line}
    return inodes


class Snapshot:
    def __init__(self, process):
        self.process = process
        self.pids = set(psutil.pids())
        self.files = _files()
        self.descriptors = descriptors()

    def leaks(self, token):
        found, new_helpers = [], 0
        children = {child.pid for child in self.process.children(recursive=True)}
        for pid in set(psutil.pids()) - self.pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if _is_helper(process):
                    new_helpers += 1
                elif pid in children or process.environ().get(VARIABLE) == token:
                    found.append(f"process {pid}, {process.status()}: {process.cmdline()}")
        files = _files() - self.files
        if WINDOWS:
            return found + list(files)
        if files:
            theirs = _mapped_inodes(set(psutil.pids()) - {os.getpid()})
            for name in files:
                with contextlib.suppress(FileNotFoundError):
                    if os.stat(f"/dev/shm/{name}").st_ino not in theirs:
                        found.append(f"/dev/shm/{name}")
        # Simulators in this process keep fonts and devices open; the engine uses only these kinds.
        kinds = ("pipe:", "/memfd:vecenv", "/dev/shm/")
        opened = [name for name in descriptors() - self.descriptors if name.startswith(kinds)]
        return found + (opened if len(opened) > new_helpers else [])


def shared_files(pids):
    """The files in /dev/shm that these processes have mapped."""
    inodes = _mapped_inodes(pids)
    return [entry.path for entry in os.scandir("/dev/shm") if entry.inode() in inodes]
