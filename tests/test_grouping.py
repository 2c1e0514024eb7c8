"""padded_batch, bucket_by_sequence_length, batch_by_size, window, unbatch and Ragged."""

import random

import numpy as np
import pytest
import torch
from helpers import fails_on, plain
from torch.utils.data import DataLoader

import torch_poc as tp
from torch_poc.testing import Raised, check_resume, outcomes, same

LENGTHS = [random.Random(i).randrange(1, 30) for i in range(90)]
RAGGED = tp.Spec((None,), torch.int64)


def sequences():
    return tp.range(len(LENGTHS)).map(lambda i: torch.full((LENGTHS[i],), i + 1), output_spec=RAGGED)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        (list, torch.int64),
        (lambda row: np.array(row, np.int32), torch.int32),
        (lambda row: torch.tensor(row, dtype=torch.float32), torch.float32),
        (lambda row: torch.tensor(row, dtype=torch.bfloat16), torch.bfloat16),
    ],
)
def test_padded_batch_pads_each_field_its_own_way_and_keeps_the_rest(form, dtype):
    rows = [{"x": form(x), "y": form(x), "n": len(x), "words": ["w"] * len(x)} for x in ([], [1, 2], [3])]
    (batch,) = check_resume(tp.from_sequence(rows).padded_batch(3, {"y": [3]}, {"y": -100}))
    assert plain(batch) == {
        "x": [[0, 0], [1, 2], [3, 0]],
        "y": [[-100, -100, -100], [1, 2, -100], [3, -100, -100]],
        "n": [0, 2, 1],
        "words": [[], ["w", "w"], ["w"]],
    }
    assert batch["x"].dtype == dtype


def test_padded_batch_pads_every_dimension():
    (batch,) = tp.from_sequence([np.ones((1, 2)), np.ones((2, 1))]).padded_batch(2, padding_values=5)
    assert batch.tolist() == [[[1, 1], [5, 5]], [[1, 5], [1, 5]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padded_shapes": {"x": [1]}}, r'field "x" of shape \(2,\) to \(1,\)'),
        ({"padded_shapes": {"x": [2, 2]}}, r'field "x" of shape \(1,\) to \(2, 2\)'),
        ({"padding_values": {"y": 1}}, r"padding_values names \['y'\]"),
        ({"padding_values": -100}, r"-100, which is no torch\.uint8"),
    ],
)
def test_padding_that_would_be_wrong_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        list(tp.from_sequence([{"x": np.ones(n, np.uint8)} for n in (1, 2)]).padded_batch(2, **options))


def test_specs():
    def spec(*shape):
        return tp.Spec(shape, torch.int64)

    assert sequences().padded_batch(4, [40], drop_last=True).element_spec == spec(4, 40)
    assert sequences().bucket_by_sequence_length(len, [9], [4, 2]).element_spec == spec(None, None)
    assert sequences().batch_by_size(len, 99, 9).element_spec == spec(None, None)
    assert sequences().window(3, drop_last=True).element_spec == spec(3, None)
    assert sequences().unbatch().element_spec == spec()
    assert sequences().enumerate().element_spec == (spec(), RAGGED)
    ds = sequences().take_while(len).shard(2, 0).split([1])[0].cache().assert_cardinality(45).ignore_errors()
    assert ds.element_spec == RAGGED


def test_a_restore_does_not_read_the_gap_after_a_rare_bucket():
    calls = []

    def build():
        ds = tp.range(30_001).filter(lambda i: calls.append(i) or True).map(lambda i: [i] * (1 if i else 5))
        return iter(ds.bucket_by_sequence_length(len, [3], [10, 10]))

    first, second = build(), build()
    outcomes(first, 2_990)
    calls.clear()
    second.load_state_dict(first.state_dict())
    assert len(calls) < 5_000
    assert same(rest := list(second), list(first))
    assert rest[-1].tolist() == [[0] * 5]


@pytest.mark.parametrize("group", [1, 3])
def test_batch_by_size_keeps_the_budget_and_each_element(group, random_blocks):
    batches = check_resume(lambda: sequences().batch_by_size(len, 100, 40, group=group))
    assert sorted(int(row[0]) for batch in batches for row in batch) == list(range(1, 91))
    assert max(batch.numel() for batch in batches) <= 100
    assert sum(batch.numel() for batch in batches) < 1.25 * sum(LENGTHS)
    assert len(batches) % group == 0


def test_groups_are_neighbours_in_size_and_come_in_a_new_order_each_epoch():
    ds = sequences().batch_by_size(len, 60, 1000, lambda rows: max(map(len, rows)), group=2)
    widths = list(ds)
    groups = [widths[i : i + 2] for i in range(0, len(widths), 2)]
    assert [width for group in sorted(groups) for width in group] == sorted(widths) != widths
    assert list(ds) != widths


def test_a_budget_may_be_a_sum_of_seconds_and_an_element_over_it_is_an_error():
    ds = tp.from_sequence([0.5, 9.0, 2.5, 0.25, 3.0]).batch_by_size(float, 3.25, 10, list, padded=False)
    *batches, error = check_resume(ds)
    assert (sorted(batches), error) == ([[0.25, 0.5, 2.5], [3.0]], Raised(ValueError))


def test_overlapping_windows_share_nothing():
    windows = list(tp.range(3).map(lambda i: torch.tensor([i])).window(2, 1))
    windows[0][1].fill_(9)
    assert plain(windows) == [[[0], [9]], [[1], [2]], [[2]]]


def test_unbatch_undoes_batch_and_keeps_a_known_length_through_a_failure(random_blocks):
    ds = tp.range(7).map(lambda i: {"n": i, "name": str(i), "x": (torch.full((2,), i / 2),)})
    assert same(check_resume(ds.batch(3).unbatch()), list(ds))
    ds = tp.range(7).map(fails_on(4)).batch(3, drop_last=True).unbatch()
    assert (len(ds), check_resume(ds)) == (6, [0, 1, 2, *[Raised(ValueError)] * 3])
    with pytest.raises(ValueError, match="same number of rows"):
        list(tp.from_tensors(([1], [1, 2])).map(tuple).unbatch())


def test_ragged_feeds_an_embedding_bag_crosses_processes_and_unbatches():
    rows = [[1, 2], [], [3], [4, 0, 1], []]
    ds = tp.from_sequence(rows).batch(3, collate_fn=tp.Ragged.from_rows)
    batches = check_resume(ds)
    bag = torch.nn.EmbeddingBag.from_pretrained(torch.arange(5.0)[:, None], mode="sum")
    assert [bag(batch.values, batch.offsets).view(-1).tolist() for batch in batches] == [[3, 0, 3], [5, 0]]
    assert same(list(tp.DataLoader(ds, batch_size=None, num_workers=2)), batches)
    assert same(list(DataLoader(ds, batch_size=None, num_workers=2)), batches)
    assert plain(check_resume(ds.map(lambda batch: {"ids": batch}).unbatch())) == [{"ids": row} for row in rows]
    for moved in (batches[0].to("meta"), next(iter(ds.to("meta")))):
        assert moved.values.is_meta and moved.offsets.is_meta


@pytest.mark.gpu
def test_ragged_padded_and_packed_batches_reach_a_gpu():
    for ds in (
        sequences().batch(4, collate_fn=tp.Ragged.from_rows),
        sequences().padded_batch(4),
        sequences().pack(16).batch(4),
    ):
        assert same([tp.resolve(batch) for batch in ds.to("cuda")], list(ds))
    assert same(
        [tp.resolve(batch) for batch in sequences().to("cuda").padded_batch(4)], list(sequences().padded_batch(4))
    )
    assert all(sequences().map(lambda x: x.is_cuda, device="cuda"))


def test_padded_batch_refuses_a_shape_for_a_scalar():
    with pytest.raises(ValueError, match="a scalar"):
        tp.range(3).padded_batch(2, [None])
    with pytest.raises(ValueError, match="a scalar"):
        list(tp.range(3).map(abs).padded_batch(2, [3]))


def test_padded_batch_takes_empty_lists_and_tensors_to_pad_with():
    (batch,) = tp.from_tensor_slices([[[1, 2]], []]).padded_batch(2, padding_values=torch.tensor(-1))
    assert batch.tolist() == [[[1, 2]], [[-1, -1]]]


def test_integers_are_never_rounded_or_wrapped():
    ds = tp.from_tensor_slices([[1], [2**63 + 1]])
    for grouped in (ds.padded_batch(2), ds.pack(2)):
        with pytest.raises(OverflowError):
            list(grouped)


def test_overlapping_windows_share_nothing_with_each_other_or_their_source():
    source = np.zeros((5, 2))
    for window in tp.from_tensor_slices(source).window(3, 1):
        for row in window:
            assert not row.any()
            row += 1
    assert not source.any()
