import json
import zlib
from collections import Counter, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import plain

import torch_poc as tp
from torch_poc.testing import Raised, check_resume, outcomes

Pair = namedtuple("Pair", "a b")


@dataclass
class Mean:
    total: float
    count: int


def test_a_state_that_changes_in_place_alters_no_output_checkpoint_or_later_pass(random_blocks):
    ds = tp.range(6).scan(torch.zeros(1), lambda total, x: (total.add_(x), total))
    assert plain(check_resume(ds)) == plain(list(ds)) == [[0], [1], [3], [6], [10], [15]]


@pytest.mark.parametrize(
    "value",
    [
        None,
        (2**70, float("inf"), -0.0, "é", b"\0\xff", [True, {3}]),
        {1: [], (2, "x"): {"ahead": 1}},
        np.arange(6, dtype=np.float16).reshape(2, 3).T,
        np.uint8(3),
        torch.tensor([[0.1, 2]], dtype=torch.bfloat16).T,
        torch.tensor(True),
        torch.empty(0, 3),
        Pair(1, Mean(0.5, 2)),
        Counter("abb"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_state_comes_back_with_its_types_from_plain_json(value):
    ds = tp.range(3).scan(value, lambda state, x: (state, repr(state)))
    assert check_resume(ds) == [repr(value)] * 3
    next(iterator := iter(ds))
    assert json.loads(zlib.decompress(iterator.state_dict()["state"]))


def test_a_state_may_grow():
    def unseen(seen, x):
        return seen | {x}, x not in seen

    assert check_resume(tp.from_sequence("abab").scan(set(), unseen)) == [True, True, False, False]


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="scan: a checkpoint cannot hold a value of type deque"):
        tp.range(3).scan(deque(), lambda state, x: (state, x))
    with pytest.raises(TypeError, match=r"must return \(state, output\)"):
        list(tp.range(3).scan(0, lambda state, x: state + x))
    ds = tp.range(2).scan(0, lambda state, x: (state, x or "a"), output_spec=tp.Spec((), int))
    assert (ds.element_spec, outcomes(iter(ds))) == (tp.Spec((), int), [Raised(TypeError), 1])


def test_a_state_may_be_an_empty_numpy_string():
    assert check_resume(tp.range(2).scan(np.str_(""), lambda state, _: (state, state))) == ["", ""]
