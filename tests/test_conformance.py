"""The pipelines recorded from tf.data, as conformance/README.md describes them."""

import json
from itertools import islice

import pytest
import torch
from helpers import ROOT, plain

import torch_poc as tp
from torch_poc.testing import check_resume

CASES = [json.loads(line) for line in (ROOT / "tests/conformance/tfdata_cases.jsonl").read_text().splitlines()]
RECORDED = 60


def total(x):
    x = plain(x)
    return x if isinstance(x, int) else sum(map(total, x.values() if isinstance(x, dict) else x))


def of_totals(functions):
    return {name: lambda x, fn=fn: fn(total(x)) for name, fn in functions.items()}


def span(n, length):
    return tp.range(10 * (n % 100), 10 * (n % 100) + length)


MAPS = of_totals(
    {
        "sum": lambda n: n,
        "plus_one": lambda n: n + 1,
        "triple": lambda n: 3 * n,
        "negate": lambda n: -n,
        "scramble": lambda n: (7 * n + 3) % 23,
        "to_tuple": lambda n: (n, n % 3),
        "to_dict": lambda n: {"a": n, "b": n % 5},
        "to_vector": lambda n: torch.tensor([n, n + 1]),
        "to_ragged": lambda n: torch.arange(n, n + n % 6),
        "to_record": lambda n: {"id": n, "tokens": torch.arange(n, n + n % 6)},
    }
)
PREDICATES = of_totals(
    {
        "even": lambda n: n % 2 == 0,
        "not_third": lambda n: n % 3 != 0,
        "not_6_mod_7": lambda n: n % 7 != 6,
        "below_8": lambda n: n < 8,
        "below_50": lambda n: n < 50,
        "always": lambda n: True,
        "never": lambda n: False,
    }
)
SCANS = {
    "running_sum": lambda state, x: (state + total(x), state + total(x)),
    "previous": lambda state, x: (total(x), state),
    "delta": lambda state, x: (total(x), total(x) - state),
}
LENGTHS = {"length": len, "tokens_length": lambda x: len(x["tokens"])}
INNERS = {"slices": tp.from_tensor_slices} | of_totals(
    {
        "empty": lambda n: span(n, 0),
        "single": tp.from_tensors,
        "three": lambda n: span(n, 3),
        "short": lambda n: span(n, n % 4),
        "uneven": lambda n: span(n, (7 * n + 3) % 10),
        "sparse": lambda n: span(n, 5 if n % 3 == 2 else 0),
        "copies": lambda n: tp.from_tensors(n).repeat(n % 5),
        "evens": lambda n: span(n, n % 7).filter(PREDICATES["even"]),
        "batches": lambda n: span(n, n % 6).batch(2),
        "forever": lambda n: span(n, 3).repeat(),
        "some_forever": lambda n: span(n, 2).repeat(n % 4 - 1),
        "nested": lambda n: tp.range(n, n + 3).interleave(INNERS["short"], 2, 1),
        "nested_blocks": lambda n: tp.range(n, n + n % 5).interleave(INNERS["uneven"], 3, 2),
        "nested_twice": lambda n: tp.range(n, n + 2).interleave(INNERS["nested"], 2, 3),
    }
)


def tensors(value):
    if isinstance(value, dict):
        if "tuple" in value:
            return tuple(map(tensors, value["tuple"]))
        return {key: tensors(item) for key, item in value["dict"].items()}
    return torch.tensor(value, dtype=torch.int64)


def build(pipeline):
    ds = tp
    for step in pipeline:
        op = step["op"]
        readers = {
            "tensors": tensors,
            "dataset": build,
            "choice_dataset": build,
            "datasets": lambda pipelines: [build(each) for each in pipelines],
            "map_func": (MAPS if op == "map" else INNERS).get,
            "predicate": PREDICATES.get,
            "scan_func": SCANS.get,
            "element_length_func": LENGTHS.get,
        }
        given = {key: readers.get(key, lambda x: x)(value) for key, value in step.items()}
        names = {"drop_remainder": "drop_last", "map_func": "fn" if op == "map" else "map_func"}
        given = {names.get(key, key): value for key, value in given.items() if key not in ("op", "deterministic")}
        ds = tp.zip(*given["datasets"]) if op == "zip" else getattr(ds, op)(**given)
    return ds


def prefixes(pipeline):
    """The pipeline up to each of its steps, and the same for the pipelines among their arguments."""
    for i, step in enumerate(pipeline):
        for inner in [*step.get("datasets", []), step.get("dataset", []), step.get("choice_dataset", [])]:
            yield from prefixes(inner)
        yield pipeline[: i + 1]


def repeats_nothing_for_ever(pipeline):
    return any(
        part[-1]["op"] == "repeat"
        and part[-1].get("count", -1) == -1
        and build(part[:-1]).cardinality() == tp.UNKNOWN
        and not list(islice(build(part[:-1]), 1))
        for part in prefixes(pipeline)
    )


def provable(pipeline):
    """Whether tf's count needs neither the shapes that it traces from a function, nor a guess."""
    for part in prefixes(pipeline):
        op, before = part[-1]["op"], part[:-1]
        if op == "unbatch" and build(before).element_spec is None:
            last = next(
                s
                for s in reversed(before)
                if s["op"] in ("map", "scan", "interleave", "flat_map", "zip")
                or "batch_size" in s
                or "bucket_boundaries" in s
            )
            if "batch_size" not in last and "bucket_boundaries" not in last:
                return False
        if op == "interleave" and "num_parallel_calls" in part[-1] and build(before).cardinality() == tp.INFINITE:
            return False  # Every inner dataset may be empty.
        if op == "choose_from_datasets":
            endless = [build(each).cardinality() == tp.INFINITE for each in part[-1]["datasets"]]
            if any(endless) and not all(endless):
                return False
    return True


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_recorded_pipeline(case, random_blocks):
    pipeline = case["pipeline"]
    if case.get("when") == "build":
        with pytest.raises(ValueError):
            build(pipeline)
        return
    ds = build(pipeline)
    if "error" in case:
        with pytest.raises(ValueError):
            list(ds)
        return
    try:
        found = plain(list(islice(ds, RECORDED + 1)))
    except ValueError as error:
        assert "cannot be repeated for ever" in str(error)
        assert repeats_nothing_for_ever(pipeline)
        return
    assert found[:RECORDED] == case["elements"]
    assert (len(found) <= RECORDED) == case["ended"]
    if (length := ds.cardinality()) != tp.UNKNOWN:
        assert (length == len(found)) if case["ended"] else (length == tp.INFINITE or length > RECORDED)
    if case["cardinality"] != tp.UNKNOWN and not case.get("cardinality_wrong") and provable(pipeline):
        assert length == case["cardinality"]
    assert plain(check_resume(ds, limit=4)) == case["elements"][:4]
