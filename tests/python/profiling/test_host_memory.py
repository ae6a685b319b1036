"""The counters' buffers must not get a job killed at its memory limit."""

import pytest

from mfuse.profiling import counters, host_memory

GIB = 2**30
V2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": f"{32 * GIB}\n",
    "sys/fs/cgroup/job/memory.stat": f"anon {14 * GIB}\nfile {16 * GIB}\nshmem {2 * GIB}\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{10 * GIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"total_rss {2 * GIB}\n",
}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(files):
        for name, text in {"proc/meminfo": f"MemAvailable: {800 * GIB // 1024} kB\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    return make


@pytest.mark.parametrize(("files", "share_gib"), [({}, 100), (V2, 2), (V1_IN_A_CONTAINER, 1)])
def test_the_tightest_limit_is_shared_among_the_ranks(machine, files, share_gib):
    assert host_memory.share_of_free_bytes() is None
    machine(files)
    assert host_memory.share_of_free_bytes() == share_gib * GIB


def test_counters_that_would_not_fit_are_left_out(machine):
    machine(V2)
    problem = counters.Sampler(0, counters.Request((), expected_s=1.0)).problem
    assert problem == "they would take 4.3 GiB of the host's memory, and this process has 2.0 GiB to spare"
