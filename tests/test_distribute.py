"""distribute, with the ranks simulated in one process."""

import io
import itertools
import logging
import random
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import fails_on, plain
from rank_data import ids_in, mixed_and_packed, read_ids, tokenise, write_ids
from torch.utils.data.datapipes.iter import IterableWrapper

import torch_poc as tp
from torch_poc.datapipes import Interleaver
from torch_poc.testing import Raised, check_resume, outcomes


def ranks_of(ds, world, uneven="allow", **options):
    return [ds.distribute(uneven, rank=rank, world_size=world, **options) for rank in range(world)]


def in_turn(parts):
    return [x for row in itertools.zip_longest(*parts, fillvalue=in_turn) for x in row if x is not in_turn]


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(ds, state, **options):
    iterator = iter(ds)
    if state is not None:
        iterator.load_state_dict(stored(state), **options)
    return iterator


def rows(n):
    return tp.range(n).map(lambda i: {"id": i})


STREAMS = {
    "indexed": lambda n: tp.range(n).shuffle(seed=0).random_map(lambda x, rng: x + rng.random(), seed=1),
    "filtered": lambda n: tp.range(2 * n).filter(lambda x: x % 2).shuffle(4, seed=0),
    "batched": lambda n: tp.range(2 * n).map(abs, num_parallel_calls=2).map(abs).prefetch().batch(2).to("cpu"),
    "mixed": lambda n: tp.sample_from_datasets([tp.range(n // 2).map(abs), tp.range(50, 50 + n - n // 2)], seed=0),
}


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize(("n", "world"), [(0, 2), (2, 5), (11, 3), (12, 3), (7, 1)])
def test_the_parts_in_turn_are_the_stream(stream, n, world, random_blocks):
    whole = plain(list(STREAMS[stream](n)))
    padded = (whole * world)[: -(-n // world) * world]
    for uneven, expected in {"allow": whole, "drop": whole[: n - n % world], "pad": padded}.items():
        parts = [check_resume(ds) for ds in ranks_of(STREAMS[stream](n), world, uneven)]
        assert plain(in_turn(parts)) == expected
        assert uneven == "allow" or len(set(map(len, parts))) == 1


def test_outside_a_distributed_run_it_is_the_whole_stream(tmp_path):
    ds = write_ids(tmp_path, [3, 4, 5]).shuffle(seed=0).interleave(read_ids, 2).shuffle(4, seed=0)
    assert list(ds.distribute("drop")) == list(ds.distribute("pad", by="file")) == list(ds.replicate()) == list(ds)


def test_what_is_dropped_is_logged(caplog):
    assert list(tp.range(11).distribute("drop", rank=0, world_size=3)) == [0, 3, 6]
    assert "the last 2 of 11 elements" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("where", ["before", "after", "loader"])
def test_a_mask_counts_each_sample_once_wherever_batch_stands(where, workers):
    seen, steps = [], set()
    for ds in ranks_of(rows(11).batch(2) if where == "before" else rows(11), 4, "pad", mask_key="real"):
        loader = tp.DataLoader(
            ds.batch(2) if where == "after" else ds, 2 if where == "loader" else None, num_workers=workers, device="cpu"
        )
        batches = list(loader)
        steps |= {len(batches), len(loader)}
        assert all(b["real"].dtype == torch.bool and b["real"].shape == b["id"].shape for b in batches)
        seen += [i for b in batches for i in b["id"][b["real"]].tolist()]
    assert sorted(seen) == list(range(11)) and steps == {2}


def test_a_mask_leaves_the_source_alone_and_is_in_the_spec():
    source = [{"id": i} for i in range(3)]
    ds = tp.from_sequence(source).distribute("pad", rank=1, world_size=2, mask_key="real")
    assert check_resume(ds) == [{"id": 1, "real": True}, {"id": 0, "real": False}]
    assert source == [{"id": i} for i in range(3)]
    columns = tp.from_tensor_slices({"id": torch.arange(3)}).batch(2).distribute("pad", mask_key="real")
    assert columns.element_spec["real"] == tp.Spec((None,), torch.bool)


def test_a_mask_fits_a_batch_that_lost_a_sample():
    ds = tp.range(4).map(fails_on(1)).map(lambda i: {"id": i}).batch(2)
    ds = ds.distribute("pad", mask_key="real").ignore_errors(False)
    assert plain(list(ds)) == [{"id": [0], "real": [True]}, {"id": [2, 3], "real": [True, True]}]


def test_an_error_reaches_only_the_rank_whose_element_it_is():
    parts = [outcomes(iter(ds)) for ds in ranks_of(tp.range(6).map(fails_on(3)), 2, "drop")]
    assert parts == [[0, 2, 4], [1, Raised(ValueError), 5]]


@pytest.mark.parametrize(
    "build",
    [
        lambda f: tp.range(64).map(f),
        lambda f: tp.range(64).map(f).shuffle(16, seed=0).batch(4).prefetch(),
        lambda f: tp.range(64).map(f, num_parallel_calls=2).batch(4).map(abs).to("cpu"),
        lambda f: tp.sample_from_datasets([tp.range(32).map(f), tp.range(32, 64).map(f, 2)], seed=0).batch(4),
        lambda f: tp.range(8).interleave(lambda i: tp.range(8 * i, 8 * i + 8), 3).map(f).repeat(1).batch(4),
    ],
)
def test_a_rank_maps_only_what_it_keeps(build):
    calls = []
    kept = list(build(lambda x: calls.append(x) or x).distribute("drop", rank=1, world_size=4))
    assert sorted(calls) == sorted(torch.as_tensor(plain(kept)).flatten().tolist()) and len(calls) == 16


def test_moved_maps_keep_their_parallelism():
    threads, lock = set(), threading.Lock()

    def alone(x):
        assert lock.acquire(blocking=False)
        time.sleep(0.001)
        lock.release()
        return x

    def parallel(x):
        threads.add(threading.current_thread())
        time.sleep(0.003)
        return x

    ds = tp.range(100).map(alone).map(parallel, num_parallel_calls=4).distribute("drop", rank=0, world_size=2)
    assert list(ds) == list(range(0, 100, 2)) and len(threads) > 1


def test_random_draws_differ_by_rank_and_by_lane(tmp_path):
    def draw(x, rng):
        return rng.random()

    after = [x for ds in ranks_of(tp.range(8), 2) for x in ds.random_map(draw, seed=0)]
    lanes = write_ids(tmp_path, [2] * 4).interleave(read_ids).random_map(draw, seed=0)
    assert len(set(after)) == len({x for ds in ranks_of(lanes, 2, by="file", lanes=4) for x in ds}) == 8


TAILS = {
    "none": lambda ds: ds,
    "batch": lambda ds: ds.map(dict).batch(2).prefetch(),
    "workers": lambda ds: tp.DataLoader(ds, 2, num_workers=random.choice([0, 1, 2]), device="cpu"),
}


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(("by", "worlds"), [("element", [2, 3, 1, 5, 5, 2]), ("file", [2, 3, 1, 6, 6, 2])])
def test_a_packed_mixture_resumes_on_other_world_sizes_again_and_again(tmp_path, by, worlds, tail, random_blocks):
    random.seed(0)
    write_ids(tmp_path / "a", [40, 3, 17, 0, 25, 9, 30]), write_ids(tmp_path / "b", [60, 21], first=1000)
    options, state, seen = {"by": by, "lanes": 6} if by == "file" else {}, None, []
    for stage, world in enumerate(worlds):
        states, parts = [], []
        for ds in ranks_of(mixed_and_packed(tmp_path), world, **options):
            source = TAILS[tail](ds)
            if tail != "workers":
                source = resumed(source, state)
            elif state:
                source.load_state_dict(stored(state))
            parts.append(outcomes(iter(source), None if stage == len(worlds) - 1 else 2))
            states.append(source.state_dict())
        state = tp.gather_state(states) if by == "file" else states[stage % world]
        seen += in_turn(parts)
    assert Counter(ids_in(seen)) == Counter(ids_in(mixed_and_packed(tmp_path)))
    if (by, tail) == ("element", "none"):
        assert plain(seen) == plain(list(mixed_and_packed(tmp_path)))


def test_a_repeated_part_resumes_on_another_world_size():
    def build(rank, world):
        return tp.range(12).shuffle(seed=0).distribute("drop", rank=rank, world_size=world).repeat().batch(3)

    first = iter(build(0, 2))
    outcomes(first, 3)
    state, whole = first.state_dict(), list(tp.range(12).shuffle(seed=0).repeat(2))
    parts = [next(resumed(build(rank, 3), state)).tolist()[:2] for rank in range(3)]
    assert in_turn(parts) == whole[18:]


def test_ranks_that_ended_unevenly_resume_at_the_end():
    iterators = [iter(ds) for ds in ranks_of(tp.range(5), 2)]
    assert list(map(list, iterators)) == [[0, 2, 4], [1, 3]]
    state = tp.gather_state([iterator.state_dict() for iterator in iterators])
    assert [list(resumed(ds, state)) for ds in ranks_of(tp.range(5), 3)] == [[], [], []]


def test_positions_that_do_not_carry_over_are_refused():
    iterators = [iter(ds) for ds in ranks_of(tp.range(20), 2)]
    outcomes(iterators[0], 3)
    state = tp.gather_state([iterator.state_dict() for iterator in iterators])
    assert [next(resumed(ds, state)) for ds in ranks_of(tp.range(20), 2)] == [6, 1]
    with pytest.raises(tp.CheckpointError, match=r"2 ranks saved at different steps.* on 3"):
        resumed(ranks_of(tp.range(20), 3)[0], state)
    shuffled = iter(ranks_of(tp.range(20), 2)[0].shuffle(4, seed=0))
    next(shuffled)
    with pytest.raises(tp.CheckpointError, match=r"shuffle.*2 ranks that saved, and rank 0 of 3"):
        resumed(ranks_of(tp.range(20), 3)[0].shuffle(4, seed=0), shuffled.state_dict())


def test_by_file_opens_only_its_own_files_and_deals_them_anew_each_epoch(tmp_path, random_blocks):
    files, opened = write_ids(tmp_path, [3, 1, 4, 1, 5, 9, 2, 6]).shuffle(seed=0), []
    parts = ranks_of(files.interleave(lambda path: opened.append(path) or read_ids(path), 2), 2, by="file", lanes=4)
    epochs = [[list(ds) for ds in parts] for _ in range(3)]
    assert len(opened) == 24 and len(set(opened[:8])) == 8
    assert sorted(in_turn(epochs[0])) == sorted(in_turn(epochs[1])) == list(range(31))
    assert set(epochs[0][0]) != set(epochs[2][0])
    assert [check_resume(ds._then(ds.node)) for ds in parts] == epochs[0]


@pytest.mark.parametrize(
    "build",
    [
        lambda files: files.take(2).shuffle(seed=0).interleave(lambda path: read_ids(path).shuffle(3, seed=0), 2),
        lambda files: files.filter(lambda path: not path.endswith("1.txt")).repeat(2).flat_map(read_ids),
        lambda files: files.split([0.5, 0.5])[0].map(lambda path: Path(path).read_text().split()).unbatch(),
        lambda files: files.flat_map(read_ids).split([0.5, 0.5])[0].take(7),
        lambda files: tp.zip(files.flat_map(read_ids), tp.range(100)).map(str),
        lambda files: tp.from_generator(lambda: iter(range(9))).map(abs),
    ],
)
def test_by_file_shares_out_the_same_elements(tmp_path, build):
    ds = build(write_ids(tmp_path, [3, 1, 4, 1, 5, 9]))
    parts = ranks_of(ds, 2, by="file", lanes=4)
    found = [list(part) for part in parts]
    assert sorted(in_turn(found)) == sorted(ds) and all(found)


@pytest.mark.parametrize("by", ["element", "file"])
@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_pools_and_threads_before_distribute_resume_on_another_world(tmp_path, by, executor):
    files = write_ids(tmp_path, [30, 1, 40, 10, 5, 9, 20, 6]).shuffle(seed=0)
    ds = files.interleave(read_ids, 2, num_parallel_calls=2).map(abs, 2, executor=executor).prefetch().batch(3)
    options = {"by": by, "lanes": 4} if by == "file" else {}
    iterators = [iter(part) for part in ranks_of(ds, 2, **options)]
    batches = [batch for iterator in iterators for batch in outcomes(iterator, 5)]
    state = tp.gather_state([iterator.state_dict() for iterator in iterators])
    batches += resumed(ranks_of(ds, 1, **options)[0], state)
    assert sorted(torch.cat(batches).tolist()) == list(range(121))


def test_few_files_are_split_by_record(tmp_path):
    parts = ranks_of(write_ids(tmp_path, [10, 2]).flat_map(read_ids), 3, by="file")
    assert [check_resume(ds) for ds in parts] == [list(range(rank, 12, 3)) for rank in range(3)]
    assert "2 files do not go round" in parts[0].node.remarks()[1]


def test_a_list_that_a_filter_leaves_short_is_split_by_record(tmp_path):
    files = write_ids(tmp_path, [6] * 8).filter(lambda path: Path(path).stem < "2")
    parts = ranks_of(files.flat_map(read_ids), 4, by="file")
    assert [check_resume(ds) for ds in parts] == [list(range(rank, 12, 4)) for rank in range(4)]


def test_a_short_list_that_is_repeated_feeds_every_lane():
    parts = ranks_of(tp.range(3).repeat(), 4, by="file")
    assert [check_resume(ds.take(6)) for ds in parts] == [[i % 3 for i in range(rank, 24, 4)] for rank in range(4)]


def test_gather_state_takes_what_has_a_position():
    iterator = iter(tp.range(3))
    assert tp.gather_state([iterator]) == tp.gather_state(iterator)
    with pytest.raises(TypeError, match=r"a Dataset has no position.*iter\(dataset\)"):
        tp.gather_state(tp.range(3))


def test_by_file_knows_its_length(tmp_path):
    ds = write_ids(tmp_path, [1] * 11).map(len).batch(2)
    assert [(len(part), len(list(part))) for part in ranks_of(ds, 2, by="file", lanes=4)] == [(4, 4), (3, 3)]


def test_lanes_outlive_the_world_size_that_chose_them(tmp_path):
    ds = write_ids(tmp_path, [2] * 8).interleave(read_ids)
    states = [iter(part).state_dict() for part in ranks_of(ds, 4, by="file")]
    with pytest.raises(tp.CheckpointError, match="4 lanes, so it resumes on 1, 2, 4 ranks, but not on 3"):
        resumed(ranks_of(ds, 3, by="file")[0], tp.gather_state(states))
    with pytest.raises(tp.CheckpointError, match="lanes=4, not 8"):
        resumed(ranks_of(ds, 4, by="file", lanes=8)[0], states[0])
    with pytest.raises(tp.CheckpointError, match=r"lacks the lanes of rank 1 .*gather_state"):
        resumed(ranks_of(ds, 4, by="file")[1], states[0])
    halves = ranks_of(ds, 2, by="file")
    assert sorted(x for part in halves for x in resumed(part, tp.gather_state(states))) == list(range(16))
    later = tp.gather_state([iter(part).state_dict() for part in halves])
    assert sorted(x for part in ranks_of(ds, 4, by="file") for x in resumed(part, later)) == list(range(16))


def test_only_a_finished_pass_counts():
    parts = ranks_of(tp.range(100).shuffle(seed=0), 2, "drop")
    next(iter(parts[0]))
    first = in_turn(map(list, parts))
    second = in_turn([list(itertools.islice(ds, len(ds))) for ds in parts])  # As a trainer that knows the length.
    third, alone = in_turn(map(list, parts)), tp.range(100).shuffle(seed=0)
    assert [first, second, third] == [list(alone) for _ in range(3)]
    next(iter(parts[0])), next(iter(parts[0]))
    with pytest.raises(RuntimeError, match=r"third time.*set_epoch.*repeat"):
        next(iter(parts[0]))
    parts[0].set_epoch(0)
    assert list(parts[0]) == first[::2]


def test_torchs_workers_share_a_ranks_part_and_count_its_epochs():
    ds, alone = tp.range(20).shuffle(seed=0).distribute("drop", rank=1, world_size=2), tp.range(20).shuffle(seed=0)
    loader = torch.utils.data.DataLoader(ds, None, num_workers=2)
    assert [list(loader), list(loader)] == [list(alone)[1::2], list(alone)[1::2]]


@pytest.mark.parametrize("inside", [True, False])
def test_a_checkpoint_after_the_last_batch_neither_loses_nor_replays_an_epoch(inside):
    def build():
        return tp.DataLoader(tp.range(12).shuffle(seed=0).distribute("drop", rank=0, world_size=2), 2)

    unbroken, restored = build(), build()
    states = [unbroken.state_dict() for _ in unbroken]
    restored.load_state_dict(states[-1] if inside else unbroken.state_dict())
    assert not inside or list(restored) == []
    assert plain(list(restored)) == plain(list(unbroken))


def draws(x):
    return random.random() < 0.5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ranks_of(tp.range(8).shuffle(), 2)[0], "no seed"),
        (lambda: ranks_of(tp.range(8).flat_map(lambda i: tp.range(3).shuffle()), 2)[0], "no seed"),
        (lambda: ranks_of(tp.range(8).filter(draws).prefetch(), 2)[0], "random_map"),
        (lambda: tp.DataLoader(ranks_of(tp.range(8).filter(draws), 2)[0], num_workers=1), "random_map"),
        (lambda: ranks_of(tp.range(8), 2, "drop", by="file")[0], "no process group"),
        (lambda: ranks_of(tp.range(8), 2, "pad")[0].filter(bool), "no process group"),
        (lambda: ranks_of(tp.range(8), 2)[0].distribute("drop"), "already"),
        (lambda: tp.zip(*ranks_of(tp.range(8), 2)), "Combine the datasets first"),
        (lambda: tp.range(2).flat_map(lambda i: tp.range(3).distribute("drop")), "inner dataset"),
        (lambda: ranks_of(tp.range(8), 2)[0].cache("unused"), "each other's file"),
        (lambda: tp.range(8).distribute("even"), "uneven must be"),
        (lambda: tp.range(8).distribute("drop", by="shard"), "by must be"),
        (lambda: tp.range(8).distribute("drop", lanes=2), "lanes is for"),
        (lambda: tp.range(8).distribute("drop", rank=0), "both rank and world_size"),
        (lambda: tp.range(8).distribute("drop", rank=2, world_size=2), "below world_size"),
        (lambda: ranks_of(tp.range(8), 2, by="file", lanes=3), "multiple of the world size"),
        (lambda: rows(8).distribute("drop", mask_key="real"), "marks the padding"),
        (lambda: rows(8).distribute("pad", mask_key="id"), "another mask_key"),
        (lambda: tp.range(8).distribute("pad", mask_key="real"), "dicts"),
        (lambda: rows(8).batch(2).map(lambda b: b | {"x": [0] * 3}).distribute("pad", mask_key="m"), "before batch"),
    ],
)
def test_refusals(build, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        list(build())


def test_the_training_loops_own_draws_are_not_blamed_on_a_function():
    entered, drawn = threading.Event(), threading.Event()

    def late(x):
        entered.set()
        return drawn.wait(5)

    ds = tp.range(4).concatenate(tp.range(4, 8).filter(late)).distribute("drop", rank=0, world_size=2).prefetch()
    first = next(iterator := iter(ds))
    assert entered.wait(5)
    torch.rand(1), drawn.set()
    assert [first, *iterator] == [0, 2, 4, 6]


def test_a_function_that_reads_another_pipeline_is_random_only_if_that_is():
    ds = tp.range(8).map(lambda i: sum(tp.range(i + 1))).filter(lambda total: total % 2)
    assert [list(part) for part in ranks_of(ds, 2)] == [[1, 15], [3, 21]]
    ds = tp.range(8).map(lambda i: next(iter(tp.range(9).shuffle()))).filter(bool)
    with pytest.raises(RuntimeError, match="draws from a global"):
        list(ranks_of(ds, 2)[0])


def test_under_a_launcher_a_pipeline_must_name_its_policy(monkeypatch):
    early = tp.range(4).distribute("drop")
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    for source in (tp.range(4), tp.DataLoader(tp.range(4)), tp.range(4).shard(2, 1).concatenate(tp.range(4))):
        with pytest.raises(ValueError, match=r"distribute.*shard.*replicate"):
            iter(source)
    with pytest.raises(ValueError, match="called as rank 0 of 1, but this is rank 1 of 2"):
        iter(early)
    assert list(tp.range(4).distribute("drop")) == list(tp.range(4).shard(2, 1)) == [1, 3]
    assert list(tp.range(4).replicate()) == [0, 1, 2, 3]
    assert list(Interleaver(IterableWrapper([2, 3]), tp.range, 1)) == [0, 1, 0, 1, 2]
    shards = [iter(tp.range(6).shard(2, index)) for index in range(2)]
    state = tp.gather_state([shard.state_dict() for shard in shards if next(shard) >= 0])
    assert list(resumed(tp.range(6).shard(2, 1), state)) == [3, 5]


def test_a_distributed_pipeline_is_a_graph(tmp_path):
    for ds in (ranks_of(tp.range(9), 2, "pad")[1], ranks_of(write_ids(tmp_path, [1] * 4), 2, by="file")[1]):
        assert list(tp.from_graph(tp.to_graph(ds))) == list(ds)


def test_explain_says_where_dealing_stops_paying(capsys):
    ranks_of(tp.range(8).map(abs).batch(2), 4)[0].explain()
    assert "stops paying" not in capsys.readouterr().out
    ranks_of(tp.range(8).filter(bool).map(abs).batch(2), 4)[0].explain()
    text = capsys.readouterr().out
    assert "runs filter" in text and "1/4" in text and "stops paying" in text and 'by="file"' in text


def sources(**weights):
    starts = {"a": 0, "b": 1000, "c": 2000}
    named = {name: tp.range(starts[name], starts[name] + 200).shuffle(seed=0).map(abs) for name in weights}
    return tp.sample_from_datasets(named, weights, seed=0)


@pytest.mark.parametrize("new", [{"a": 1, "b": 9}, {"a": 1, "b": 1, "c": 2}, {"b": 1}])
def test_a_changed_mixture_goes_on_with_each_source_exactly(new, caplog, random_blocks):
    before = [iter(ds.batch(4).prefetch()) for ds in ranks_of(sources(a=3, b=1), 2, "drop")]
    seen = [x for iterator in before for batch in outcomes(iterator, 7) for x in batch.tolist()]
    state, after = before[1].state_dict(), [ds.batch(5) for ds in ranks_of(sources(**new), 3, "drop")]
    with pytest.raises(tp.CheckpointError, match="keep_sources"):
        resumed(after[0], state)
    after = [ds.batch(5) for ds in ranks_of(sources(**new), 3)]
    for ds in after:
        saved_at_once = resumed(ds, state, changed="keep_sources").state_dict()
        seen += [x for batch in resumed(ds, saved_at_once) for x in batch.tolist()]
    assert sorted(x for x in seen if "abc"[x // 1000] in new) == sorted(sources(**new))
    assert "Buffers lose nothing" in caplog.text


@pytest.mark.parametrize("options", [{}, {"by": "file", "lanes": 2}])
def test_a_changed_mixture_repeats_nothing_and_logs_what_buffers_lose(options, caplog):
    def build(world, **weights):
        return [tp.DataLoader(ds, 2) for ds in ranks_of(sources(**weights).shuffle(8, seed=0), world, **options)]

    before, [after] = build(2, a=3, b=1), build(1, a=1, b=1, c=1)
    seen = [x for loader in before for batch in outcomes(iter(loader), 1) for x in batch.tolist()]
    after.load_state_dict(tp.gather_state([loader.state_dict() for loader in before]), changed="keep_sources")
    with caplog.at_level(logging.WARNING):
        seen += [x for batch in after for x in batch.tolist()]
    assert len(set(seen)) == len(seen) and "['a', 'b'] go on; ['c'] are new" in caplog.text
    assert 0 < 600 - len(seen) <= int(caplog.text.split("at most ")[1].split()[0]) < 50


def test_a_packed_mixture_that_loses_a_source_repeats_no_token():
    before = iter(sources(a=1, b=1).map(tokenise).pack(8).batch(2).distribute("drop"))
    seen = ids_in(outcomes(before, 3))
    rest = ids_in(resumed(sources(b=1, c=1).map(tokenise).pack(16), before.state_dict(), changed="keep_sources"))
    assert len(set(seen + rest)) == len(seen + rest)
    assert {token // 10 for token in rest} > set(range(2000, 2200)) and min(rest) > 10_000


def test_keep_sources_restarts_a_changed_source_and_needs_names(caplog):
    first = iter(sources(a=1, b=1))
    seen = outcomes(first, 50)
    changed = tp.sample_from_datasets({"a": tp.range(200).shuffle(seed=0).map(abs), "b": tp.range(-5, 0)}, seed=0)
    rest = list(resumed(changed, first.state_dict(), changed="keep_sources"))
    assert sorted(x for x in seen + rest if x < 1000) == list(range(-5, 200))
    assert "['b'] have changed, and start again" in caplog.text
    with pytest.raises(tp.CheckpointError, match=r"sample_from_datasets\(\{name"):
        resumed(tp.range(5), first.state_dict(), changed="keep_sources")
