"""The life of a worker process, once `boot` has set it up: wait, serve, and in the end close."""

import contextlib
from collections.abc import Mapping

from vecenv.errors import Terminated
from vecenv.shm import channel as ch
from vecenv.shm.channel import ACTIVITY, SERVED
from vecenv.shm.mailbox import Mailbox
from vecenv.shm.segment import Segment
from vecenv.shm.waiting import Waiter
from vecenv.simulators import SIMULATORS
from vecenv.workers import timers
from vecenv.workers.script import Script
from vecenv.workers.server import Server
from vecenv.workers.settings import Handles, WorkerSettings


def run(
    settings: WorkerSettings,
    handles: Handles,
    script: Script | None,
    handlers: Mapping[int, object],
) -> None:
    """`handlers` are the script's signal handlers."""
    for simulator in SIMULATORS:
        simulator.before_construction()
    size = len(settings.envs)
    with open(handles.to_worker, "rb", 0) as inbox, open(handles.to_parent, "r+b", 0) as outbox:
        segment = Segment(handles.marker, ch.channel_bytes(size))
        mailboxes = (Mailbox(inbox), Mailbox(outbox))
        channel = ch.Channel(segment, size, (handles.go, handles.done), mailboxes)
        server = Server(channel, settings, handles, script)
        wait, go, words = Waiter(settings.spin).wait, channel.go, channel.words
        try:
            with timers.running_handlers(handlers, words):
                while True:
                    if wait(go, words[SERVED], 2.0):
                        if not server.serve():
                            break
                    elif not _is_alive(settings.trainer):
                        break  # The guardian was killed with it.
        except Terminated:
            # The note of what was running is for the crash report, and closing would replace it.
            note = channel.words[ACTIVITY]
            with contextlib.suppress(Terminated):
                server.runner.close(stuck=ch.read_activity(note)[1])
            channel.words[ACTIVITY] = note
            raise
        server.runner.close()


def _is_alive(trainer: int) -> bool:
    from vecenv.system.health import (
        is_alive_and_older,  # It brings psutil, which would slow a start.
    )

    return is_alive_and_older(trainer)
