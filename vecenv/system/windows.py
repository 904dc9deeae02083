"""What Windows has in place of signals and zombies. No other system imports this."""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import weakref
from typing import IO

if sys.platform == "win32":
    import _winapi

    _kernel = ctypes.WinDLL("kernel32")
    _kernel.CreateEventW.restype = _kernel.OpenEventW.restype = ctypes.c_void_p
    _kernel.SetEvent.argtypes = (ctypes.c_void_p,)

    _EVENT_MODIFY_STATE = 2
    _TERMINATED = 0x10000  # The exit code that multiprocessing reads as SIGTERM.
    _CRASHES = {
        0xC0000005: signal.SIGSEGV,  # An access violation.
        0xC00000FD: signal.SIGSEGV,  # A stack overflow.
        0xC000001D: signal.SIGILL,
        0xC0000094: signal.SIGFPE,
        0xC0000409: signal.SIGABRT,
    }

    def listen(stack: IO[bytes]) -> None:
        """Answer `request` from a thread. Native code that holds the GIL keeps it from running."""
        names = (_event_name(os.getpid(), what) for what in ("stack", "end"))
        events = [_kernel.CreateEventW(None, False, False, name) for name in names]
        threading.Thread(target=_answer, args=(events, stack), name="vecenv", daemon=True).start()

    def _answer(events: list[int], stack: IO[bytes]) -> None:
        while True:
            ending = _winapi.WaitForMultipleObjects(events, False, _winapi.INFINITE)
            if stack.closed:
                return
            if ending:
                signal.raise_signal(signal.SIGTERM)
                signal.raise_signal(signal.SIGINT)  # Only this one wakes a thread that sleeps.
            else:
                faulthandler.dump_traceback(stack)

    def request(pid: int, what: str) -> None:
        """Ask a process for its "stack", or to "end". One that doesn't `listen` hears nothing."""
        if event := _kernel.OpenEventW(_EVENT_MODIFY_STATE, False, _event_name(pid, what)):
            _kernel.SetEvent(event)
            _winapi.CloseHandle(event)

    def _event_name(pid: int, what: str) -> str:
        return f"vecenv-{pid}-{what}"

    def die_of(number: int) -> None:
        code = _TERMINATED if number == signal.SIGTERM else number
        _winapi.TerminateProcess(_winapi.GetCurrentProcess(), code)

    def as_signal(code: int) -> int:
        """An exit code as other systems give it: for a crash, minus the signal's number."""
        return -_CRASHES[code] if code in _CRASHES else code

    def reserve_pid(pid: int, owner: object) -> None:
        """A pid is not given out again while anyone has a handle on its process."""
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        weakref.finalize(owner, _winapi.CloseHandle, handle).atexit = False
