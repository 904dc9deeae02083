"""Runs a script with a /dev/shm, or with pids, of its own."""

import shutil
import subprocess

import pytest


def isolated(setup, *flags):
    """A prefix for `start`: the shell command `setup` runs first, in new namespaces."""
    for extra in ([], ["--map-root-user"]):
        unshare = [shutil.which("unshare") or "false", "--mount", *flags, *extra, "sh", "-c"]
        if not subprocess.run([*unshare, setup], capture_output=True).returncode:
            return [*unshare, f'{setup} && "$@"', "sh"]
    pytest.skip(f"This system permits no private namespace for: {setup}")


def own_dev_shm(options):
    return isolated(f"mount -t tmpfs -o {options} tmpfs /dev/shm")
