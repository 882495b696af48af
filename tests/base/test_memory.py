"""Free memory under the limits of jobs and containers, whose files are mocked."""

import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from sommerpy.base import memory

MB = 2**20
OWN = "proc/self/cgroup"
V2 = "sys/fs/cgroup"
V1 = "sys/fs/cgroup/memory"
UNLIMITED = 2**63 - 4096


def v2(group, limit, anon=0, shmem=0):
    stat = f"anon {anon * MB}\nfile {700 * MB}\nfile_mapped {600 * MB}\nshmem {shmem * MB}"
    return {f"{V2}/{group}/memory.max": limit, f"{V2}/{group}/memory.stat": stat}


def v1(group, limit, rss=0):
    stat = f"rss 0\ntotal_cache {700 * MB}\ntotal_rss {rss * MB}\ntotal_shmem 0"
    return {f"{V1}/{group}/memory.limit_in_bytes": limit, f"{V1}/{group}/memory.stat": stat}


MACHINES = {
    "no groups": ({}, 5000),
    "no limit": ({OWN: "0::/job"} | v2("job", "max"), 5000),
    "a job": ({OWN: "0::/slurm/job"} | v2("slurm/job", 1000 * MB, 100, 50) | v2("slurm/other", MB), 850),
    "a step of a job": ({OWN: "0::/job/step"} | v2("job/step", "max", 100) | v2("job", 1000 * MB, 300), 700),
    "a crowded parent": ({OWN: "0::/a/b"} | v2("a/b", 1000 * MB, 100) | v2("a", 4000 * MB, 3800), 200),
    "a container": ({OWN: "0::/"} | v2("", 1000 * MB, 100), 900),
    "over its limit": ({OWN: "0::/"} | v2("", 1000 * MB, 1001), 0),
    "version 1": (
        {OWN: "5:cpu,cpuacct:/x\n4:memory:/job/a:b\n0::/"} | v1("job", 1000 * MB, 200) | v1("", UNLIMITED),
        800,
    ),
    "a container of version 1": ({OWN: "4:memory:/docker/hidden"} | v1("", 1000 * MB, 100), 900),
    "no statistics": ({OWN: "4:memory:/", f"{V1}/memory.limit_in_bytes": 1000 * MB}, 1000),
}


@pytest.mark.parametrize(("files", "left"), MACHINES.values(), ids=MACHINES)
def test_the_tightest_group_decides_and_files_do_not_count(files, left, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    monkeypatch.setattr(memory, "_left_in_process", list)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000 * MB))
    assert memory.available_bytes() == pytest.approx(0.9 * left * MB)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("name", "count"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_what_a_ulimit_leaves_can_be_allocated_and_more_is_refused(name, count):
    process = psutil.Process()
    resource = getattr(psutil, name)
    before = process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), count) + 200 * MB, before[1]))
    try:
        assert np.empty(int(memory.available_bytes()), np.uint8).size > 150 * MB
        with pytest.raises(ValueError, match="needs 250.0 MB"):
            memory.require_memory(250 * MB, "This", "")
    finally:
        process.rlimit(resource, before)
