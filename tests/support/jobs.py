"""Suspends a job, as a scheduler does."""

import contextlib

import psutil


@contextlib.contextmanager
def suspended(pid):
    """Stop a process that the test started, and its descendants but for the caller."""
    stopped, queue = [], [psutil.Process(pid)]
    try:
        for process in queue:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process != psutil.Process():
                    process.suspend()
                    stopped.append(process)
                    queue += process.children()
        yield
    finally:
        for process in reversed(stopped):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
