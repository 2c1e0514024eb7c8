import copy
import pickletools
import threading

import pytest
import torch.distributed.checkpoint as dcp
from helpers import run_python

import torch_poc as tp
from torch_poc.testing import check_resume, outcomes


def shuffled(size=10):
    return tp.range(30).shuffle(size, seed=0)


def test_a_pass_takes_its_epoch_at_its_first_next():
    ds, reference = shuffled(), shuffled()
    late, early = iter(ds), iter(ds)
    late.state_dict()
    assert [list(early), list(late)] == [list(reference), list(reference)]
    ds.set_epoch(0)
    assert list(ds) == list(shuffled())


def test_threads_get_each_element_once():
    iterator = iter(tp.range(100_000).map(int).shuffle(100))
    parts = [[] for _ in range(4)]
    threads = [threading.Thread(target=part.extend, args=(iterator,)) for part in parts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(x for part in parts for x in part) == list(range(100_000))


def test_reset_replays_the_pass_and_the_end_stays_the_end():
    iterator = iter(shuffled())
    first = list(iterator)
    assert list(iterator) == []
    iterator.reset()
    assert list(iterator) == first
    iterator.close()
    with pytest.raises(tp.UninitializedError):
        next(iterator)


@pytest.mark.parametrize("taken", [30, 31], ids=["in the loop", "after it"])
def test_a_save_at_the_end_neither_loses_nor_replays_an_epoch(taken):
    ds, restarted = tp.range(30).shuffle(10), tp.range(30).shuffle(10)
    outcomes(iterator := iter(ds), taken)
    (resumed := iter(restarted)).load_state_dict(iterator.state_dict())
    assert list(resumed) == [] and list(restarted) == list(ds)


def test_a_checkpoint_ignores_how_a_pipeline_runs():
    outcomes(iterator := iter(shuffled().map(int)), 13)
    resumed = iter(shuffled().prefetch().map(abs, 2).to("cpu").prefetch(3))
    resumed.load_state_dict(iterator.state_dict())
    assert list(resumed) == list(iterator)


def test_a_refused_checkpoint_names_the_difference_and_leaves_the_iterator():
    state, iterator = iter(shuffled(10)).state_dict(), iter(shuffled(20))
    head = outcomes(iterator, 3)
    with pytest.raises(tp.CheckpointError, match=r"shuffle \(stage 2\).*buffer_size=10.*buffer_size=20"):
        iterator.load_state_dict(state)
    for bad, why in (({}, "not a"), ({**state, "state": b"?"}, "damaged"), ({**state, "version": 99}, "format 99")):
        with pytest.raises(tp.CheckpointError, match=why):
            iterator.load_state_dict(bad)
    assert head + list(iterator) == list(shuffled(20))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_is_no_pickle_and_passes_distributed_checkpoint(tmp_path):
    outcomes(iterator := iter(shuffled()), 7)
    assert iterator.state_dict().keys() == {"version", "fingerprint", "state"}
    with pytest.raises(ValueError):
        list(pickletools.genops(iterator.state_dict()["state"]))
    dcp.save({"data": iterator}, checkpoint_id=tmp_path)
    dcp.load({"data": (resumed := iter(shuffled()))}, checkpoint_id=tmp_path)
    assert list(resumed) == list(iterator)


def test_after_ctrl_c_the_stream_and_its_checkpoint_go_on_exactly():
    interrupts = {17}

    def work(x):
        if x in interrupts:
            interrupts.clear()
            raise KeyboardInterrupt
        return x

    def build():
        return iter(tp.range(40).map(work).shuffle(4, seed=0))

    iterator, seen = build(), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(iterator)
    (resumed := build()).load_state_dict(iterator.state_dict())
    assert seen + list(resumed) == seen + list(iterator) == list(build())


def test_a_copy_counts_its_own_epochs():
    ds = shuffled().map(lambda x: x)
    list(ds)
    assert list(copy.deepcopy(ds)) == list(ds)


def test_check_resume_catches_a_pipeline_that_does_not_resume():
    counter = iter(range(1000))
    with pytest.raises(AssertionError, match="from position 0"):
        check_resume(tp.range(3).map(lambda _: next(counter)))


def test_importing_and_building_leave_cuda_alone_and_exit_is_clean():
    script = """
import torch, torch_poc as tp
tp.DataLoader(tp.range(4).batch(2).to("cuda").poc("gpu", "gpu", "gpu"), None, device="cuda")
assert not torch.cuda.is_initialized() and "_cuda.abi3" not in open("/proc/self/maps").read()
running = iter(tp.range(10**9).map(int, 2).batch(2).prefetch())
next(running)
"""
    run_python("-c", script)
