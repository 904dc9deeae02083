"""Runs at the start of every interpreter under the emulation, and so in workers too."""

import _multiprocessing
import errno
import os
import signal
import sys

LINUX_ONLY = {
    os: "sched_getaffinity sched_setaffinity memfd_create posix_fallocate pidfd_open waitid",
    signal: "SIGRTMIN SIGRTMAX pidfd_send_signal",
}
for module, names in LINUX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)
signal.SIGEMT = signal.Signals(16)  # One that Linux has and doesn't use.
del _multiprocessing.flags["HAVE_SEM_TIMEDWAIT"]


def asked_by_vecenv():
    """Whether the nearest caller outside the standard library is vecenv. Others need Linux."""
    frame = sys._getframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != __name__ and package not in sys.stdlib_module_names:
            return package == "vecenv"
        frame = frame.f_back
    return False


class Platform(str):
    """Is "darwin" in vecenv's own comparisons."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other == self.seen_from(sys._getframe(1))

    def __ne__(self, other):
        return other != self.seen_from(sys._getframe(1))

    def seen_from(self, frame):
        return "darwin" if frame.f_globals.get("__name__", "").startswith("vecenv.") else str(self)


def hide(path):
    if str(path).startswith(("/proc/", "/sys/", "/dev/shm")) and asked_by_vecenv():
        raise FileNotFoundError(errno.ENOENT, "macOS has no such file", str(path))


def stat(path, *, real=os.stat, **keywords):
    hide(path)
    return real(path, **keywords)


def audit(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        hide(arguments[0])


for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
    abilities.add(stat)
os.stat, sys.platform = stat, Platform(sys.platform)
sys.addaudithook(audit)
