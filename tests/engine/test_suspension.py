"""Time for which the whole job is suspended counts against no deadline."""

import time
from pathlib import Path

from tests.support.fronts import finish, script, start
from tests.support.jobs import suspended
from tests.support.leaks import eventually
from vecenv.system import clock

PROGRAM = """
    import time, warnings
    from pathlib import Path
    import gymnasium as gym, vecenv

    def dawdle(phase):
        Path(phase).touch()
        while Path(phase).exists():
            time.sleep(0.01)

    class Dawdler(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(3)

        def __init__(self, slow=False):
            self.slow = slow and not dawdle("construction")

        def reset(self, **_):
            return 0, {}

        def step(self, action):
            if action:
                dawdle([None, "step", "recv"][action])
            return 0, 0.0, False, False, {}

        def close(self):
            if self.slow:
                dawdle("close")

    warnings.simplefilter("error")
    options = dict(num_workers=2, context="fork", start_timeout=2, step_timeout=2)
    envs = vecenv.AsyncVectorEnv([Dawdler, lambda: Dawdler(slow=True)], **options)
    envs.reset()
    for _ in range(50):
        envs.step([0, 0])
    envs.step_async([0, 1])
    envs.step_wait(timeout=2)
    envs.close(timeout=2)
    with vecenv.Pool([Dawdler] * 2, 1, **options) as pool:
        pool.async_reset()
        pool.recv(), pool.recv()
        pool.send([0, 2], [0, 1])
        pool.recv(), pool.recv(timeout=2)
    print("done")
"""


def test_no_timeout_or_stall_warning_follows_a_suspension():
    process = start(script(PROGRAM))
    for phase, seconds in {"construction": 2.2, "step": 3.5, "close": 2.2, "recv": 2.2}.items():
        assert eventually(lambda path=Path(phase): path.exists() or process.poll() is not None)
        if process.poll() is not None:
            break
        time.sleep(0.15)  # For the parent to see the work begin.
        with suspended(process.pid):
            time.sleep(seconds)
        time.sleep(0.15)  # And to see that it has not ended.
        Path(phase).unlink()
    assert finish(process) == (0, "done\n", "")


def test_the_clock_counts_naps_and_work_but_no_jumps(monkeypatch):
    now = {"wall": 0.0, "cpu": 0.0}
    monkeypatch.setattr(clock, "monotonic", lambda: now["wall"])
    monkeypatch.setattr(clock, "thread_time", lambda: now["cpu"])
    monkeypatch.setattr(clock, "_last", (0.0, 0.0, clock.get_ident(), 0.0))

    def after(wall, cpu):
        before = clock.running_time()
        now.update(wall=now["wall"] + wall, cpu=now["cpu"] + cpu)
        return round(clock.running_time() - before, 6)

    assert [after(0.05, 0), after(20, 20), after(3600, 0), after(3600, 5)] == [0.05, 20, 0.1, 5.1]
