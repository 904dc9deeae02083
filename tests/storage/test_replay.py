"""A recording survives the crash, and `vecenv replay` repeats it."""

import functools
import hashlib
import os
import pickle
import random
import signal
import struct
import sys
import zlib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.support.faults import Probe
from tests.support.fronts import finish, poisoned, probes, script, start
from vecenv.cli import main
from vecenv.storage import recording

ZEROS = np.zeros(4, np.int64)


def replay(path, *options, text=None):
    return finish(start("-m", "vecenv", "replay", path, *options), text)


@pytest.fixture
def replay_here(monkeypatch, capsys):
    """Replay within this process, for a recording that doesn't end in a crash."""
    monkeypatch.setattr("sys.path", [*sys.path])
    registry = dict(gym.registry)

    def run(path):
        capsys.readouterr()
        return main(["replay", str(path)]), *capsys.readouterr()

    yield run
    gym.registry.update(registry)


class Witness(gym.Wrapper):
    """Writes down all that happens to its env in an episode, and raises at a given point."""

    def __init__(self, make, episode, step):
        super().__init__(make())
        self.countdown, self.fatal_step, self.note = episode, step, None

    def reset(self, **arguments):
        result = self.env.reset(**arguments)
        self.log = [(arguments.get("options"), result[0].tobytes())]
        self.countdown -= 1
        return result

    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        note = zlib.crc32(self.note)
        draws = random.random(), np.random.random()
        self.log.append((pickle.dumps(action), observation.tobytes(), reward, note, draws))
        if len(self.log) > self.fatal_step and self.countdown <= 0:
            self.testify()
        return observation, reward, terminated, len(self.log) > self.fatal_step, info

    def testify(self):
        Path("testimony").write_bytes(pickle.dumps(self.log))
        raise ArithmeticError("caught in the act")

    def close(self):
        if hasattr(self, "log"):
            Path("at-close").write_bytes(pickle.dumps(self.log))
        super().close()


def pendulum():
    return gym.make("Pendulum-v1").unwrapped


def cheetah():
    return gym.make("HalfCheetah-v5")


def sticky_pong():
    return gym.make("ale_py:ALE/Pong-v5", obs_type="ram")


@pytest.mark.parametrize(
    ("front", "make", "episode", "steps", "form"),
    [
        ("vector", pendulum, 1, 5, np.ndarray.tolist),
        ("pool", pendulum, 3, 5, lambda batch: batch.astype("f4" if batch.sum() < 0 else "f8")),
        ("vector", cheetah, 2, 20, np.asarray),
        ("pool", sticky_pong, 2, 60, np.asarray),
    ],
    indirect=["front"],
)
def test_a_replay_repeats_the_current_episode_to_the_bit(
    front, replay_here, make, episode, steps, form
):
    factory = functools.partial(Witness, make, episode, steps)
    with front([factory], num_workers=1, record_dir="crashes") as envs:
        envs.action_space.seed(0)
        envs.reset(seed=7, options={"x_init": 0.1} if make is pendulum else None)
        envs.set_attr("note", b"early")
        with pytest.raises(ArithmeticError, match="vecenv replay") as caught:
            for step in range(episode * (steps + 1)):
                envs.step(form(envs.action_space.sample()))
                if step % (steps + 1) in (1, 2):  # Two of these overflow the log's buffer.
                    envs.set_attr("note", bytes([step]) * 40_000)
    assert [str(path.absolute()) for path in Path("crashes").iterdir()] == [caught.value.recording]
    Path("at-close").unlink()
    code, out, err = replay_here(caught.value.recording)
    testimony = pickle.loads(Path("testimony").read_bytes())
    assert len(testimony) == steps + 1
    assert pickle.loads(Path("at-close").read_bytes()) == testimony
    # The wrapper counts episodes, and a replay has only one.
    if episode == 1:
        assert (code, f"raised in step {steps}" in out) == (1, True)
        assert "caught in the act" in err
    else:
        assert (code, f"Replayed {steps} steps, and nothing failed" in out) == (0, True)


def test_a_segfault_in_a_scripts_own_env_is_repeated_with_its_stack():
    code = """
        import ctypes, gymnasium as gym, vecenv
        from gymnasium.envs.classic_control import CartPoleEnv

        class Brittle(CartPoleEnv):
            def step(self, action):
                if self.np_random.random() < 0.01:
                    print("fatal state", list(self.state), flush=True)
                    ctypes.string_at(0)
                return super().step(action)

        gym.register("Brittle-v0", Brittle)
        with vecenv.AsyncVectorEnv([lambda: gym.make("Brittle-v0")], record_dir="crashes") as envs:
            envs.reset(seed=1)
            while True:
                envs.step(envs.action_space.sample())
    """
    _, seen, err = finish(start(script(code)))
    os.unlink("script.py")
    (path,) = Path("crashes").iterdir()
    assert f"vecenv replay {path.absolute()}" in err
    code, out, err = replay(str(path))
    assert code == -signal.SIGSEGV
    assert seen.startswith("fatal state")
    assert seen in out
    assert "Recorded: env 0 (Brittle-v0) died of SIGSEGV in step" in out
    assert 'script.py", line 9 in step' in err, err


def test_pdb_stops_just_before_the_call_that_failed():
    with vecenv.AsyncVectorEnv(probes(), context="fork", record_dir="crashes") as envs:
        envs.reset(seed=0)
        envs.step(ZEROS)
        with pytest.raises(vecenv.WorkerCrashed) as caught:
            envs.step(poisoned("abort"))
    commands = "p 'steps so far', env.steps\ncontinue\n"
    code, out, _ = replay(caught.value.recording, "--pdb", text=commands)
    assert "('steps so far', 1)" in out
    assert code == -signal.SIGABRT


@pytest.mark.parametrize(
    ("fault", "phase"),
    [
        pytest.param("segfault", "construction", marks=pytest.mark.fresh),
        ("segfault", "reset"),
        ("hang", "step"),
    ],
)
def test_a_failure_in_any_phase_is_recorded(front, replay_here, fault, phase):
    factories = probes(culprit=3, fault=fault, phase=phase, fuse="fuse")
    Path("fuse").touch()
    with (
        pytest.raises((vecenv.WorkerCrashed, vecenv.StepTimeout)) as caught,
        front(factories, record_dir="crashes", step_timeout=1.2) as envs,
    ):
        envs.reset(seed=0)
        envs.step(ZEROS)
    code, out, _ = replay_here(caught.value.recording)
    assert code == 0
    assert f"Now the last thing recorded: {phase}" in out


def test_each_restart_logs_its_recording(front, caplog):
    with front(probes(), record_dir="crashes", on_failure="restart") as envs:
        envs.reset(seed=0)
        envs.step(poisoned("segfault") + poisoned("raise", 0))
    paths = list(Path("crashes").iterdir())
    assert sorted(path.name[:4] for path in paths) == ["env0", "env3"]
    assert all(f"vecenv replay {path.absolute()}" in caplog.text for path in paths)


def test_a_run_with_no_failure_keeps_one_episode_and_leaves_nothing():
    with vecenv.AsyncVectorEnv([Probe], context="fork", record_dir="crashes") as envs:
        envs.reset(seed=0)
        (log,) = Path("crashes").glob("*/*")
        size = log.stat().st_size
        for _ in range(5000):
            envs.step(ZEROS[:1])
        assert log.stat().st_size == size
    assert not list(Path("crashes").iterdir())


def entry(kind, data):
    data = data if isinstance(data, bytes) else pickle.dumps(data, 4)
    return kind + struct.pack("<Q", len(data)) + data


class Echo(gym.Env):
    def reset(self, *, seed=None, options=None):
        print("reset", seed, options, self.np_random.integers(1000))

    def step(self, action):
        print("step", type(action).__name__, np.asarray(action).dtype, action, self.gain)


def version_1():
    setup = {"env_id": 9, "failure": "it fell over", "registrations": {}, "sys_path": []}
    reset = {"arguments": {"options": {"level": 2}}, "generator": np.random.default_rng(0)}
    return b"".join([
        b"vecenv recording\n\x01\x00\x00\x00",
        entry(b"S", {**setup, "factory": b"ctests.storage.test_replay\nEcho\n."}),
        entry(b"C", b"(cvecenv.front\n_set_attr\n(Vgain\nI3\ntt."),
        entry(b"C", b"(cvecenv.front\n_call\n(Vtypo\n(t(dtt."),
        entry(b"R", reset),
        entry(b"F", ("<f4", (2,), True)),
        entry(b"a", struct.pack("<2f", 0.5, -1.0)),
        entry(b"F", ("<i2", (), False)),
        entry(b"a", struct.pack("<h", 300)),
        entry(b"A", [1.5]),
    ])  # fmt: skip


def test_a_recording_of_version_1_stays_readable(replay_here):
    Path("old.vecenv").write_bytes(version_1())
    code, out, _ = replay_here("old.vecenv")
    assert code == 0
    assert [line for line in out.splitlines() if line.startswith(("reset", "step"))] == [
        f"reset None {{'level': 2}} {np.random.default_rng(0).integers(1000)}",
        "step ndarray float32 [ 0.5 -1. ] 3",
        "step int16 int16 300 3",
        "step list float64 [1.5] 3",
    ]
    assert "Going on after AttributeError" in out


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (None, "No such file"),
        (lambda data: b"", "not a vecenv recording"),
        (lambda data: data[:17] + b"\x04" + data[18:], "version 4"),
        (lambda data: data[:21], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + entry(b"?", b""), "damaged"),
    ],
)
def test_a_bad_file_is_refused_before_any_of_it_runs(replay_here, damage, complaint):
    if damage:
        Path("bad.vecenv").write_bytes(damage(version_1()))
    code, out, err = replay_here("bad.vecenv")
    assert (code, out) == (2, "")
    assert complaint in err


def version_2(number=2):
    """From the documented format, and not by the code that writes it."""
    data = version_1().replace(b"\n\x01", b"\n%c" % number, 1) + b"E" + struct.pack("<Q", 32)
    return data + hashlib.sha256(data).digest()


def test_later_versions_are_version_1_with_an_end_mark_and_a_checksum(replay_here):
    assert recording.whole(version_1()[21:]) == version_2(number=3)
    Path("old.vecenv").write_bytes(version_1())
    Path("new.vecenv").write_bytes(version_2())
    assert replay_here("new.vecenv") == replay_here("old.vecenv")


def test_every_truncation_is_refused():
    data = version_2()
    for size in range(len(data)):
        Path("cut.vecenv").write_bytes(data[:size])
        with pytest.raises(recording.UnreadableRecording, match="cut short"):
            recording.read("cut.vecenv")


@st.composite
def damaged(draw, data):
    """With some bytes changed, lost or added."""
    start = draw(st.integers(0, len(data) - 1))
    flipped = st.integers(1, 255).map(lambda mask: bytes([data[start] ^ mask]) + data[start + 1 :])
    spliced = st.tuples(st.binary(max_size=9), st.integers(start, len(data)))
    found = data[:start] + draw(flipped | spliced.map(lambda pair: pair[0] + data[pair[1] :]))
    return found if found != data else data + b"\0"


@settings(max_examples=300)
@given(damaged(version_2()))
def test_any_damage_is_exit_code_2_before_anything_runs(replay_here, data):
    Path("bad.vecenv").write_bytes(data)
    code, out, err = replay_here("bad.vecenv")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "damaged" in err or "cut short" in err


@pytest.mark.parametrize(
    ("sound", "unsound"),
    [
        (b"sys_path", b"sys_pith"),
        (b"\nEcho\n", b"\nEcko\n"),
        (b"(Vgain\nI3\ntt.", b"(Vgain\nI3\ntt!"),
        (b"arguments", b"argumints"),
        (b"<f4", b"<f8"),
    ],
)
def test_an_entry_of_version_1_that_cannot_be_loaded_is_not_blamed_on_the_env(
    replay_here, sound, unsound
):
    assert sound in version_1()
    Path("bad.vecenv").write_bytes(version_1().replace(sound, unsound, 1))
    code, out, err = replay_here("bad.vecenv")
    assert (code, "raised" in out, err.count("\n")) == (2, False, 1)
    assert "damaged" in err
