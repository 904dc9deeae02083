"""Placement, on described machines and on this one."""

import collections
import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st

import vecenv
from tests.support.envs import Echo, echoes
from tests.support.fronts import output_of, script
from vecenv.engine import processes as crew
from vecenv.engine.placement import place, with_device
from vecenv.system.cpus import Cpu, Topology, read_topology

ALLOWED = sorted(os.sched_getaffinity(0))
needs_two_cpus = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two CPUs")


def machine(cores, threads=1, nodes=1, mask=None, **rest):
    """Numbered as Linux does it: the first thread of every core, then the second."""
    cpus = [Cpu(i % cores * nodes // cores, i % cores, i) for i in range(cores * threads)]
    return Topology(tuple(cpu for cpu in cpus if mask is None or cpu.id in mask), **rest)


def cpu_sets(*arguments, **keywords):
    return [assignment.cpus for assignment in place(*arguments, **keywords).assignments]


def test_workers_default_to_the_cpus_and_never_exceed_the_envs():
    workstation = machine(24, threads=2)
    assert sorted(cpu_sets(workstation, 512)) == [(cpu,) for cpu in range(48)]
    assert len(cpu_sets(workstation, 5)) == len(cpu_sets(workstation, 5, num_workers=9)) == 5


def test_each_worker_gets_a_physical_core_before_any_two_share_one():
    workstation = machine(24, threads=2)
    assert cpu_sets(workstation, 24) == [(core, core + 24) for core in range(24)]
    sizes = collections.Counter(map(len, cpu_sets(workstation, 30)))
    assert sizes == {2: 18, 1: 12}


@pytest.mark.parametrize("workers", [8, 12, 16, 100, 128, 200, 256])
def test_workers_spread_evenly_over_numa_nodes_and_none_spans_two(workers):
    server = machine(128, threads=2, nodes=8)
    nodes = [{cpu % 128 // 16 for cpu in cpus} for cpus in cpu_sets(server, 1024, workers)]
    assert {len(spanned) for spanned in nodes} == {1}
    loads = collections.Counter(spanned.pop() for spanned in nodes)
    assert len(loads) == 8 and max(loads.values()) - min(loads.values()) <= 1


def test_fewer_workers_than_nodes_get_whole_nodes():
    sets = cpu_sets(machine(128, threads=2, nodes=8), 64, 4)
    assert [{cpu % 128 // 16 for cpu in cpus} for cpus in sets] == [{0, 1}, {2, 3}, {4, 5}, {6, 7}]


def test_a_slurm_mask_without_cpu_0_is_kept_to():
    job = machine(32, threads=2, nodes=2, mask={14, 15, 16, 17, 46, 47, 48, 49})
    assert cpu_sets(job, 4) == [(14, 46), (15, 47), (16, 48), (17, 49)]
    with pytest.raises(ValueError, match=r"CPU 0, but this process may only use \[14, 15, 16"):
        place(job, 4, affinity=[0, 14])


def test_a_mask_that_is_uneven_over_nodes_is_shared_out_evenly():
    job = machine(32, nodes=2, mask={15, *range(16, 31)})
    assert sorted(map(len, cpu_sets(job, 2))) == [8, 8]
    assert sorted(map(len, cpu_sets(job, 4))) == [4, 4, 4, 4]


def test_a_quota_limits_the_workers_and_leaves_them_unpinned_and_not_spinning():
    placement = place(machine(64, quota=2.5), 64)
    assert [assignment.cpus for assignment in placement.assignments] == [None] * 3
    assert not placement.spin


def test_a_quota_that_covers_every_cpu_changes_nothing():
    assert place(machine(4, quota=4.0), 8) == place(machine(4), 8)


def test_more_workers_than_cpus_are_not_pinned_but_keep_to_a_chosen_list():
    assert cpu_sets(machine(4), 8, 5) == [None] * 5
    assert cpu_sets(machine(4), 8, 3, affinity=[1, 3]) == [(1, 3)] * 3
    assert not place(machine(4), 8, 5).spin


def test_a_chosen_list_sets_the_default_count_and_is_shared_out():
    assert cpu_sets(machine(16), 64, affinity=[9, 3, 4]) == [(3,), (4,), (9,)]


def test_a_system_that_cannot_pin_runs_unpinned_and_refuses_a_list():
    laptop = machine(8, can_pin=False)
    assert cpu_sets(laptop, 8) == [None] * 8
    with pytest.raises(ValueError, match="cannot pin"):
        place(laptop, 8, affinity=[0])


def test_two_jobs_on_one_machine_need_not_share_a_core():
    # Both get the same sets, and each set has room for the scheduler to keep them apart.
    sets = cpu_sets(machine(64), 4)
    assert sets == [tuple(range(start, start + 16)) for start in range(0, 64, 16)]


@given(
    st.sets(st.integers(0, 47), min_size=1),
    st.sampled_from([(48, 1, 1), (24, 2, 2), (12, 4, 3), (24, 2, 8)]),
    st.integers(1, 70),
    st.integers(1, 48),
)
def test_envs_and_cpus_are_each_shared_out_exactly_once(mask, shape, num_envs, workers):
    assignments = place(machine(*shape, mask=mask), num_envs, min(workers, len(mask))).assignments
    assert len(assignments) == min(workers, len(mask), num_envs)
    assert [env for assignment in assignments for env in assignment.envs] == list(range(num_envs))
    assert max(len(assignment.envs) for assignment in assignments) == math.ceil(
        num_envs / len(assignments)
    )
    assert all(assignment.cpus for assignment in assignments)
    assert sorted(cpu for assignment in assignments for cpu in assignment.cpus) == sorted(mask)


def test_gpus_are_numbered_within_the_visible_ones():
    environ = {"CUDA_VISIBLE_DEVICES": "MIG-a1, 5", "MUJOCO_EGL_DEVICE_ID": "0"}
    assert with_device(environ, 1) == dict.fromkeys(environ, "5")
    assert with_device(environ, 0) == {"CUDA_VISIBLE_DEVICES": "MIG-a1"}
    with pytest.raises(ValueError, match="names GPU 2"):
        with_device(environ, 2)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def v1(folder, quota):
    folder = f"sys/fs/cgroup/{folder}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


QUOTAS = {
    "v2 in a container": ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 2.5),
    "v2, set on an ancestor": (
        "0::/pods/a:b",
        {
            "sys/fs/cgroup/pods/cpu.max": "125000 50000",
            "sys/fs/cgroup/pods/a:b/cpu.max": "800000 100000",
        },
        2.5,
    ),
    "v2, unlimited": ("0::/job", {"sys/fs/cgroup/job/cpu.max": "max 100000"}, math.inf),
    "v1 on the host": ("5:cpuset:/x\n4:cpu,cpuacct:/docker/a", v1("cpu/docker/a", 250000), 2.5),
    "v1 in a container": ("4:cpu,cpuacct:/docker/a\n0::/", v1("cpu", 250000), 2.5),
    "v1 under its joint name": ("4:cpu,cpuacct:/a", v1("cpu,cpuacct/a", 250000), 2.5),
    "v1, unlimited": ("1:cpu:/", v1("cpu", -1), math.inf),
    "no cgroups": ("", {}, math.inf),
}


@pytest.mark.parametrize(("groups", "files", "quota"), QUOTAS.values(), ids=QUOTAS)
def test_the_quota_is_read_from_the_cgroup(tmp_path, monkeypatch, groups, files, quota):
    monkeypatch.setattr("vecenv.system.cpus.allowed_cpus", lambda: list(range(64)))
    write(tmp_path, {"proc/self/cgroup": groups, **files})
    topology = read_topology(tmp_path)
    assert topology.quota == quota
    assert len(place(topology, 64).assignments) == (3 if quota == 2.5 else 64)


def test_nodes_and_siblings_are_read_for_the_allowed_cpus(tmp_path, monkeypatch):
    monkeypatch.setattr("vecenv.system.cpus.allowed_cpus", lambda: [1, 2, 3, 9])
    for cpu, node, siblings in [(1, 0, "1,9"), (9, 0, "1,9"), (2, 10, "2-3"), (3, 10, "2-3")]:
        folder = f"sys/devices/system/cpu/cpu{cpu}"
        write(tmp_path, {f"{folder}/topology/thread_siblings_list": siblings})
        (tmp_path / folder / f"node{node}").mkdir()
    assert cpu_sets(read_topology(tmp_path), 2) == [(1, 9), (2, 3)]


class Introspective(Echo):
    def __init__(self):
        super().__init__()
        self.built_on = sorted(os.sched_getaffinity(0))

    def blas_threads(self):
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}


def test_workers_here_are_pinned_as_planned_before_their_envs_are_built():
    before = threadpoolctl.threadpool_info(), os.getpriority(os.PRIO_PROCESS, 0)
    nice = min(before[1] + 1, 19)  # At 19, a busy machine would starve them for minutes.
    with vecenv.AsyncVectorEnv([Introspective] * 2, nice=nice) as envs:
        assert [worker.cpus for worker in envs.workers] == cpu_sets(read_topology(), 2)
        for worker in envs.workers:
            process, expected = psutil.Process(worker.pid), list(worker.cpus or ALLOWED)
            assert process.cpu_affinity() == expected
            assert envs.get_attr("built_on", worker.env_ids[0]) == (expected,)
            assert process.nice() == nice
        assert envs.call("blas_threads") == ({1}, {1})
    assert sorted(os.sched_getaffinity(0)) == ALLOWED
    assert (threadpoolctl.threadpool_info(), os.getpriority(os.PRIO_PROCESS, 0)) == before


def test_workers_under_a_quota_really_run_unpinned(monkeypatch):
    monkeypatch.setattr(crew, "read_topology", lambda: read_topology()._replace(quota=0.5))
    with vecenv.AsyncVectorEnv(echoes(4)) as envs:
        (worker,) = envs.workers
        assert worker.cpus is None
        assert psutil.Process(worker.pid).cpu_affinity() == ALLOWED


@needs_two_cpus
def test_a_real_mask_without_the_first_cpu_is_kept_to():
    code = f"""
import os
os.sched_setaffinity(0, [{ALLOWED[-1]}])
import gymnasium, vecenv
env_fns = [lambda: gymnasium.make("CartPole-v1")] * 3
with vecenv.AsyncVectorEnv(env_fns) as envs:
    print([sorted(os.sched_getaffinity(worker.pid)) for worker in envs.workers])
try:
    vecenv.AsyncVectorEnv(env_fns, affinity=[{ALLOWED[0]}])
except ValueError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert output == [
        f"[[{ALLOWED[-1]}]]",
        f"affinity names CPU {ALLOWED[0]}, but this process may only use [{ALLOWED[-1]}].",
    ]


@needs_two_cpus
def test_openmps_binding_of_the_caller_takes_no_cpu_from_the_workers(monkeypatch):
    """It loads the runtime that torch does, and spares the seconds of torch's import."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    code = f"""
        import ctypes, os, vecenv
        from tests.support.envs import Echo

        def load_openmp(_):
            ctypes.CDLL({str(next(torch.glob("lib/libgomp*")))!r})
            return sorted(os.sched_getaffinity(0))

        print(load_openmp(None))
        for affinity in ("auto", None):
            with vecenv.AsyncVectorEnv([Echo] * 2, affinity=affinity) as envs:
                print(envs.apply(load_openmp))
    """
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    shares = tuple(list(cpus or ALLOWED) for cpus in cpu_sets(read_topology(), 2))
    lines = output_of(script(code)).splitlines()
    assert lines == list(map(str, [ALLOWED[:1], shares, (ALLOWED, ALLOWED)]))
