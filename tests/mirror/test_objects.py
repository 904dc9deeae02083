"""What a factory captures: the shared stays shared or is refused, and the large is held once."""

import sys

import pytest

from tests.mirror.programs import on_both, run, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists shared memory.")


@pytest.mark.usefixtures("either_way")
def test_shared_memory_and_descriptors_stay_live():
    write(curriculum="import multiprocessing\nLEVEL = multiprocessing.RawValue('i', 0)")
    lines = on_both("""
        import multiprocessing, multiprocessing.shared_memory, numpy as np, curriculum
        from kit import Base, Vector, restart

        spawn = multiprocessing.get_context("spawn")
        disk = np.memmap("table.bin", np.int32, "w+", shape=(4, 2000))
        read_only = np.memmap("table.bin", np.int32, "r", offset=8000, shape=(3, 2000))
        block = multiprocessing.shared_memory.SharedMemory(create=True, size=64)
        raw, value = multiprocessing.RawArray("d", 3), spawn.Value("i", 0)
        views = [disk[::-2, 5], read_only[2, 5:], np.ndarray(8, int, block.buf), np.frombuffer(raw)]
        queue, (ours, theirs) = spawn.SimpleQueue(), multiprocessing.Pipe()
        log = open("log.txt", "w", buffering=1)

        class Mine(Base):
            def __init__(self, *things):
                self.views, self.raw, self.value, self.queue, self.pipe, self.log = things

            def probe(self):
                import curriculum
                with self.value.get_lock():
                    self.value.value += 1
                self.views[0][1] += 1
                self.queue.put("queue"); self.pipe.send("pipe"); print("env", file=self.log)
                return [int(v[0]) for v in self.views], self.raw[0], curriculum.LEVEL.value

        envs = Vector([lambda: Mine(views, raw, value, queue, theirs, log)])
        for level in (7, 8):
            disk[3, 5] = views[2][0] = raw[0] = curriculum.LEVEL.value = level
            print("trainer", file=log)
            print(envs.call("probe"), value.value, disk[1, 5], queue.get(), ours.recv())
            restart(envs)
        envs.close(); log.close(); block.unlink(); views.clear()
        print(open("log.txt").read().split())
    """)
    assert lines == [
        "(([7, 7, 7, 7], 7.0, 7),) 1 1 queue pipe",
        "(([8, 8, 8, 8], 8.0, 8),) 2 2 queue pipe",
        "['trainer', 'env', 'trainer', 'env']",
    ]


def test_what_only_a_fork_can_share_is_refused():
    out, _ = run("""
        import mmap, multiprocessing, numpy as np
        from kit import Base, Vector

        anonymous = np.frombuffer(mmap.mmap(-1, 8), int)
        for cells in (anonymous, multiprocessing.get_context("fork").Array("i", 1)):
            try:
                Vector([lambda: cells and Base()])
            except ValueError as error:
                print(error)
    """)
    array, lock = out.splitlines()
    assert "'ndarray' object: it is shared memory with no file" in array
    assert "'RLock' object: it comes from the \"fork\" context" in lock


def test_arrays_of_every_layout_arrive_equal():
    lines = on_both("""
        import numpy as np
        from kit import Base, Vector

        rng, arrays = np.random.default_rng(0), []
        for dtype in ["u1", ">f4", "c16", "U3", "M8[s]", "?", "O", [("a", "i2"), ("b", "f8")]] * 40:
            array = rng.integers(0, 99, rng.integers(0, 40, 2)).astype(dtype)
            arrays += [array, array.T, array[::-2, 1:], array.copy()]
            arrays[-1].flags.writeable = False

        class Mine(Base):
            def probe(self):
                pairs = ((a.tolist(), a.dtype.name, a.shape) for a in arrays)
                return list(pairs), [a.flags.writeable for a in arrays if a.dtype == "c16"]

        envs = Vector([Mine])
        print(envs.call("probe") == (Mine().probe(),))
        envs.close()
    """)
    assert lines == ["True"]


def test_a_large_table_is_held_once_and_each_envs_writes_stay_its_own():
    out, _ = run("""
        import os, numpy as np, psutil
        from kit import Base, Vector, restart

        class Mine(Base):
            def __init__(self, table, rank):
                self.table = table
                table[0] += rank

            def probe(self):
                return int(self.table.sum())

        def megabytes(envs):
            pids = [os.getpid(), *(process.pid for process in envs.processes)]
            return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e6

        used = []
        for size in (1000, 12_500_000):
            table = np.ones(size)
            factories = [lambda rank=rank: Mine(table, rank) for rank in range(8)]
            with Vector(factories, num_workers=2) as envs:
                if size > 1000:
                    table[1] = 0
                    restart(envs)
                assert envs.call("probe") == tuple(range(size, size + 8))
                used.append(megabytes(envs))
        print(used[1] - used[0] - 100, table[0])
    """)
    beside_the_scripts_own, first = map(float, out.split())
    assert 70 < beside_the_scripts_own < 140
    assert first == 1


@pytest.mark.parametrize("on", ["vecenv", pytest.param("gymnasium", marks=pytest.mark.slow)])
def test_torchs_shared_tensors_and_its_default_dtype_carry_over(on):
    program = """
        import warnings, numpy as np, torch
        from kit import Base, Vector

        torch.set_default_dtype(torch.float64)
        level, model = torch.zeros(3).share_memory_(), torch.nn.Linear(2, 1).share_memory()
        table = torch.zeros(100_000, dtype=torch.bfloat16)

        class Mine(Base):
            def __init__(self, *things):
                self.level, self.array, self.model, self.table = things

            def probe(self):
                self.table[0] += 1
                seen = self.level[0], self.array[1], self.model.bias[0].detach(), self.table[0]
                assert generator is torch.default_generator
                return *map(int, seen), str(torch.ones(1).dtype)

        array, generator = level.numpy(), torch.default_generator
        envs = Vector([lambda: Mine(level[1:], array, model, table)] * 2)
        with torch.no_grad():
            level[1] = model.bias[0] = 7
        print(set(envs.call("probe")), table.untyped_storage().resizable())
        with warnings.catch_warnings(record=True) as caught:
            envs.set_attr("level", level)
        level[0] = 9
        print(envs.call("probe")[0][0] == 9 or "a copy of this shared" in str(caught[0].message))
        envs.close()
    """
    assert run(program, on) == ("{(7, 7, 7, 1, 'torch.float64')} True\nTrue\n", "")
