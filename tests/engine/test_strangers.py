"""Clean-up ends what is its own, and neither a stranger nor a daemon that is still wanted."""

import os
import signal
import subprocess

import pytest

from tests.support.faults import Probe
from tests.support.fronts import finish, output_of, poisoned, script, start
from tests.support.leaks import eventually, is_running
from tests.support.namespaces import isolated

REUSE = """
    import contextlib, os, signal, time, psutil, vecenv
    from tests.support.faults import Probe
    from tests.support.leaks import eventually, is_running

    def stranger_in_the_group(pid, leader_stays):
        '''Gives the pid to a new process, which leads a group with one more member.'''
        time.sleep(0.02)  # Starting times are counted in hundredths of a second.
        reading, writing = os.pipe()
        with open("/proc/sys/kernel/ns_last_pid", "w") as file:
            file.write(str(pid - 1))
        if not (leader := os.fork()):
            os.setpgid(0, 0)
            if member := os.fork():
                os.write(writing, str(member).encode())
            time.sleep(600 if leader_stays or not member else 0)
            os._exit(0)
        assert leader == pid
        member = int(os.read(reading, 20))
        if not leader_stays:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(leader, 0)
        return [member, leader] if leader_stays else [member]

    for noticed in (True, False):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL if noticed else signal.SIG_IGN)
        for leader_stays in (True, False):
            envs = vecenv.AsyncVectorEnv([Probe], context="fork")
            pid = envs.workers[0].pid
            os.kill(pid, signal.SIGKILL)
            if noticed:
                with contextlib.suppress(vecenv.WorkerCrashed):
                    envs.reset()
            assert eventually(lambda: not psutil.pid_exists(pid))
            strangers = stranger_in_the_group(pid, leader_stays)
            envs.close(timeout=0.1)
            print(all(map(is_running, strangers)))
"""


def test_a_stranger_that_gets_a_crashed_workers_pid_is_left_alone_and_so_is_its_group():
    """The strangers end with the namespace."""
    own_pids = isolated("echo 50 >/proc/sys/kernel/ns_last_pid", "--pid", "--fork", "--mount-proc")
    assert output_of(script(REUSE), prefix=own_pids) == "True\n" * 4


class Server(Probe):
    def start_server(self):
        """A daemon, as adb starts one, and an ordinary child that has no marker.

        The tests run this by `get_attr`, which a restart does not repeat.
        """
        shell = ["sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!"]
        self._child = subprocess.Popen(["sleep", "600"], env={})
        return int(subprocess.check_output(shell, start_new_session=True)), self._child.pid


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("fault", ["segfault", "hang"])
@pytest.mark.parametrize("front", ["vector"], indirect=True)
def test_a_restart_spares_a_daemon_and_so_does_close_if_asked(front, fault, keep):
    options = {"on_failure": "restart", "step_timeout": 1.2 if fault == "hang" else None}
    with front([Server], keep_daemons=keep, **options) as envs:
        envs.reset(seed=0)
        ((daemon, child),) = envs.get_attr("start_server")
        assert envs.step(poisoned(fault, 0, 1))[3][0]
        assert (is_running(daemon), is_running(child)) == (True, False)
    assert is_running(daemon) == keep
    if keep:
        os.kill(daemon, signal.SIGKILL)


@pytest.mark.parametrize("keep", [False, True])
def test_the_guardian_treats_the_daemon_of_a_replaced_worker_as_close_does(keep):
    code = f"""
        import os, psutil, vecenv
        from tests.engine.test_strangers import Server

        options = dict(context="fork", on_failure="restart", keep_daemons={keep})
        envs = vecenv.AsyncVectorEnv([Server], **options)
        envs.reset(seed=0)
        ((daemon, _),) = envs.get_attr("start_server")
        envs.step([100])
        print(daemon, *(child.pid for child in psutil.Process().children()), flush=True)
        os.kill(os.getpid(), 9)
    """
    daemon, *family = map(int, finish(start(script(code)))[1].split())
    assert eventually(lambda: not any(map(is_running, family)))
    assert is_running(daemon) == keep
    if keep:
        os.kill(daemon, signal.SIGKILL)
