"""The tuner's choices, on modelled workloads and on real pools. Rates are measured in benchmarks/autotune.py."""

import os
import threading
import time

import pytest
import torch
from helpers import eventually
from loader_data import Items, Stream, pid_of

import torch_poc as tp
from torch_poc.ops import pooled, prefetch
from torch_poc.runtime import resources, tuning
from torch_poc.runtime.tuning import Load, Tuner
from torch_poc.testing import outcomes


def settle(monkeypatch, cpus, *, wait=0.0, work=0.0, handover=0.0, step=0.0, gil=False, machine=64):
    """The width that is kept, where an element takes `wait` and `work` seconds, and the reader `step` more."""
    monkeypatch.setattr(tuning, "usable_cpus", lambda: cpus)
    tuner = Tuner(tuning.first_width(), 0, 128, threads=True)
    for _ in range(30):
        width = tuner.width
        each = wait + work + step
        if width:
            each = max((wait + work) / width, work + handover + step if gil else work / machine, handover + step)
        count = 0.1 / each
        tuner.observe(Load(count, 0.1, 0.1 - count * step, count * (wait + work), count * work))
    return tuner.best


def test_choices(monkeypatch):
    assert settle(monkeypatch, 8, wait=0.01, work=1e-5) == 128
    assert 20 <= settle(monkeypatch, 8, wait=0.02, work=1e-5, step=1e-3) <= 64
    assert settle(monkeypatch, 8, work=1e-3, handover=1e-4, gil=True) == 0
    assert settle(monkeypatch, 8, work=1e-7, handover=1e-6, step=1e-6) == 0
    assert settle(monkeypatch, 8, work=1e-3) == 8  # The machine has more, but they are other ranks'.
    assert settle(monkeypatch, 32, work=1e-3) == 32


def test_usable_cpus_follow_affinity_quota_and_ranks(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(48))
    found = []
    for name, quota in (("free", "max 100000"), ("limited", "1200000 100000")):
        monkeypatch.setattr(resources, "_cgroups", lambda root: [root])
        monkeypatch.setattr(resources, "_CGROUPS", tmp_path / name)
        (tmp_path / name).mkdir()
        (tmp_path / name / "cpu.max").write_text(quota)
        (tmp_path / name / "memory.max").write_text(str(1 << 30))
        for ranks in ("1", "8"):
            monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
            found.append(resources.usable_cpus())
    assert found == [48, 8, 12, 1.5] and resources.memory_budget() == 8 << 20


@pytest.mark.parametrize("face", ["threads", "processes", "loader"])
def test_waiting_work_gets_more_workers_and_the_stream_stays(face):
    def slow(i):
        time.sleep(0.005)
        return i, (os.getpid(), threading.get_ident())

    ds = tp.range(10**9).map(slow) if face == "loader" else tp.range(10**9).map(slow, tp.AUTOTUNE, executor=face)
    seen = []
    with iter(tp.DataLoader(ds, None, num_workers="auto") if face == "loader" else ds) as iterator:
        most = min(tuning.first_width() + 1, 16)
        assert eventually(lambda: seen.extend(outcomes(iterator, 100)) or len({who for _, who in seen}) >= most, 30)
    assert [i for i, _ in seen] == list(range(len(seen)))


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_the_stream_and_its_checkpoints_survive_any_change_of_width(monkeypatch, executor, random_blocks):
    widths = iter([0, 3, 1, 0, 2] * 1000)
    monkeypatch.setattr(tuning.Meter, "note", lambda self, *_: setattr(self.tuner, "width", next(widths)))
    iterator = iter(tp.range(900).map(lambda x: -x, tp.AUTOTUNE, executor=executor))
    head = outcomes(iterator, 500)
    (resumed := iter(tp.range(900).map(lambda x: -x))).load_state_dict(iterator.state_dict())
    assert head + list(iterator) == head + list(resumed) == list(range(0, -900, -1))


@pytest.mark.parametrize("module", [pooled, prefetch])
def test_read_ahead_keeps_to_the_memory_budget(monkeypatch, module):
    monkeypatch.setattr(module, "memory_budget", lambda: 1)
    monkeypatch.setattr(pooled, "first_width", lambda: 4)
    made = []
    ds = tp.range(60).map(lambda i: made.append(i) or torch.empty(5 << 20), tp.AUTOTUNE if module is pooled else None)
    leads = [time.sleep(0.002) or len(made) - i for i, _ in enumerate(ds if module is pooled else ds.prefetch(), 1)]
    assert max(leads[10:]) <= 2


def test_prefetch_deepens_for_an_input_that_comes_in_bursts():
    made = []

    def bursty(i):
        time.sleep(0.1 * (i % 20 == 19))
        return made.append(i) or torch.empty(1 << 20)

    leads = [time.sleep(0.01) or len(made) - i for i, _ in enumerate(tp.range(100).map(bursty).prefetch(), 1)]
    assert max(leads[:10]) <= 3 < max(leads)


def test_a_torch_datasets_worker_count_changes_only_between_epochs_and_resumes():
    loader = tp.DataLoader(Items(48, lambda i: time.sleep(0.02) or pid_of(i)), None, num_workers="auto")
    counts = []
    for _ in range(2):
        pids = list(loader)
        counts.append(loader.num_workers)
        assert pids == (pids[: counts[-1]] * 48)[:48]
    assert counts[1] > counts[0]
    next(iter(saved := tp.DataLoader(Stream(4), num_workers=5)))
    (resumed := tp.DataLoader(Stream(4), num_workers="auto")).load_state_dict(saved.state_dict())
    assert len(list(resumed)) == 49
