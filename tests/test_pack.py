import random

import numpy as np
import pytest
import torch
from helpers import plain

import torch_poc as tp
from torch_poc.testing import Raised, check_resume, outcomes, same


def documents(seed, count=25, longest=14):
    rng = random.Random(seed)
    return [list(range(100 * i + 1, 100 * i + 1 + rng.randrange(longest))) for i in range(count)]


def rendered(rows, length):
    def field(of):
        return [([v for i, part in enumerate(row, 1) for v in of(i, part)] + [0] * length)[:length] for row in rows]

    fields = (
        field(lambda i, part: part),
        field(lambda i, part: [i] * len(part)),
        field(lambda i, part: range(len(part))),
    )
    return [dict(zip(("tokens", "segment_ids", "positions"), row, strict=True)) for row in zip(*fields, strict=True)]


def concatenated(docs, length, most):
    rows = [[]]
    for doc in docs:
        while doc:
            if not (room := length - sum(map(len, rows[-1]))) or len(rows[-1]) == most:
                rows.append([])
                room = length
            rows[-1].append(doc[:room])
            doc = doc[room:]
    return rows


def first_fitted(docs, length, most):
    rows = []
    for part in [doc[i : i + length] for doc in docs for i in range(0, len(doc), length)]:
        fitting = [row for row in rows if len(row) != most and sum(map(len, row)) + len(part) <= length]
        fitting[0].append(part) if fitting else rows.append([part])
    return rows


@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
@pytest.mark.parametrize("most", [None, 1, 2])
@pytest.mark.parametrize("method", ["concatenate", "first_fit"])
def test_rows_are_those_of_the_plain_algorithm(method, most, overlong, random_blocks):
    docs = documents(str((method, most, overlong)))
    ds = tp.from_tensor_slices(docs).pack(8, method, overlong=overlong, max_segments=most, buffer_size=10)
    docs = [doc if len(doc) <= 8 or overlong == "split" else doc[: 8 * (overlong == "truncate")] for doc in docs]
    if method == "concatenate":
        rows = concatenated(docs, 8, most)
    else:
        rows = [row for i in range(0, len(docs), 10) for row in first_fitted(docs[i : i + 10], 8, most)]
    assert plain(check_resume(ds)) == rendered(rows, 8)


def test_first_fit_is_right_on_many_documents():
    docs = documents(0, 600, 90)
    assert plain(list(tp.from_sequence(docs).pack(100, "first_fit"))) == rendered(first_fitted(docs, 100, None), 100)


@pytest.mark.parametrize("form", [np.array, lambda doc: np.array(doc, np.uint16), torch.tensor, list])
def test_any_form_of_document_batches_alike_in_workers_too(form):
    docs = documents(1)
    ds = tp.from_sequence([form(doc) for doc in docs]).pack(8, drop_last=True)
    batches = list(ds.batch(3))
    assert same(batches, list(ds.map(lambda row: row).batch(3)))
    assert same(batches, list(tp.DataLoader(ds.batch(3).map(lambda batch: batch), batch_size=None, num_workers=1)))
    tokens = [token for doc in docs for token in doc]
    assert torch.equal(
        torch.cat([batch["tokens"] for batch in batches]).view(-1), torch.tensor(tokens[: len(tokens) // 8 * 8])
    )


def test_fields_are_cut_at_the_same_points_and_padded_each_with_its_own_value():
    table = {"ids": np.ones((2, 3), np.uint16), "labels": np.full((2, 3), 7, np.uint8), "mel": torch.ones(2, 3, 2)}
    ds = tp.from_tensor_slices(table).pack(4, padding_values={"ids": 9})
    last = check_resume(ds)[-1]
    assert plain(last) == {
        "ids": [1, 1, 9, 9],
        "labels": [7, 7, -100, -100],
        "mel": [[1, 1], [1, 1], [0, 0], [0, 0]],
        "segment_ids": [1, 1, 0, 0],
        "positions": [0, 1, 0, 0],
    }
    assert ds.element_spec == {name: tp.Spec.of(value) for name, value in last.items()}
    last = list(tp.from_tensor_slices(table).pack(4, padding_values=5))[-1]
    assert (last["ids"][-1], last["labels"][-1]) == (5, -100)


@pytest.mark.parametrize(
    "bad", [5, "text", ["a"], [0.5], {"tokens": [1], "more": [1]}, {"tokens": [1, 2], "more": [1]}, ([1], [2]), [1] * 5]
)
def test_a_bad_document_fails_alone_after_those_before_it(bad, random_blocks):
    ds = tp.from_sequence([[1, 2], bad, [3]]).pack(4, overlong="error").map(lambda row: row["tokens"].tolist())
    assert check_resume(ds) == [[1, 2, 0, 0], Raised(ValueError), [3, 0, 0, 0]]


def test_first_fit_asks_what_to_do_with_a_long_document():
    with pytest.raises(ValueError, match=r"5 tokens, and a row only 4.*truncate"):
        list(tp.from_tensors([1] * 5).pack(4, "first_fit"))


@pytest.mark.parametrize("method", ["concatenate", "first_fit"])
def test_a_restore_over_documents_of_other_lengths_is_refused(method):
    docs = [[1] * 5 for _ in range(50)]
    first, second = (iter(tp.from_sequence(docs).pack(12, method)) for _ in range(2))
    outcomes(first, 4)
    docs[:] = [[1] * 6] * 50
    with pytest.raises(tp.CheckpointError, match="other sizes"):
        second.load_state_dict(first.state_dict())
