import base64
import collections
import dataclasses
import json
import pickle
import re
import sys
import threading
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, plain, run_python

import torch_poc as tp
from torch_poc.core import functions
from torch_poc.core.node import SECRET, Node
from torch_poc.core.ragged import Ragged
from torch_poc.graph import catalog
from torch_poc.ops.range import Range
from torch_poc.storage.listing import Url
from torch_poc.testing import check_resume, same


@tp.register_function("graph.add")
def add(x, amount=1):
    return x + amount


@tp.register_function("graph.rows")
def rows(i):
    return tp.range(10 * i, 10 * i + 4).shuffle()


@tp.register_function("graph.counter", stateful=True)
def counter(x, scale=1):
    return x


@tp.register_function("graph.running_sum")
def running_sum(total, x):
    return total + x, total


@tp.register_function("graph.length")
def length(x):
    return len(x)


SHUFFLED = tp.range(4).shuffle()
DOCUMENTS = tp.from_sequence([np.arange(n) for n in (1, 4, 2, 3, 1)])


def again(dataset, trusted=False, **options):
    return tp.from_graph(tp.to_graph(dataset, **options), trusted=trusted)


def edited(dataset, **changes):
    """The dataset's graph with other entries in its last step."""
    graph = json.loads(tp.to_graph(dataset))
    graph["steps"][-1].update(changes)
    return json.dumps(graph).encode()


def holding(value):
    return edited(tp.from_tensors(0), arguments={"tensors": value})


def test_another_process_gets_the_same_stream_and_checkpoints(tmp_path):
    np.arange(400, dtype=np.uint16).tofile(tmp_path / "a.bin")
    files = tp.list_files(tmp_path / "*.bin").interleave(partial(tp.read_tokens, length=4))
    dataset = files.shuffle(16).map(partial(add, amount=torch.ones(4)), 2).batch(3).prefetch()
    (tmp_path / "graph").write_bytes(tp.to_graph(dataset))
    iterator = iter(dataset)
    head = [next(iterator) for _ in range(5)]
    torch.save(iterator.state_dict(), tmp_path / "state")
    script = """if True:
        import sys, torch, torch_poc as tp
        tp.register_function("graph.add", lambda x, amount: x + amount)
        dataset = tp.from_graph(open(sys.argv[1] + "/graph", "rb").read())
        whole, rest = list(dataset), iter(dataset)
        rest.load_state_dict(torch.load(sys.argv[1] + "/state"))
        print([[batch.tolist() for batch in part] for part in (whole, rest)])"""
    rest = list(iterator)
    assert json.loads(run_python("-c", script, tmp_path, cwd=ROOT)) == plain([head + rest, rest])


@pytest.mark.parametrize(
    "dataset",
    [
        tp.range(9).shuffle().repeat(2).take(13).batch(2, drop_last=True).poc("cpu", "cpu", "cpu"),
        tp.range(3).interleave(rows, 2).map(add, output_spec=tp.Spec((), int)).filter(partial(add, -3)),
        tp.from_sequence(["a", "b"], output_spec=tp.Spec((), str)).ignore_errors(),
        tp.from_tensor_slices({"x": torch.ones(3, 2), "n": [1, 2, 3]}).batch(2).to("cpu", keep_on_host="n"),
        tp.zip(SHUFFLED, SHUFFLED.enumerate()).concatenate(tp.zip(SHUFFLED, SHUFFLED.enumerate())).cache(),
        tp.sample_from_datasets([SHUFFLED, tp.range(3).flat_map(rows)], [0.3, 0.7]).window(3, 2),
        tp.choose_from_datasets([tp.range(3), tp.range(5, 9)], tp.range(2).repeat()).take_while(add).shard(2, 1),
        tp.range(8).split([0.5, 0.5], seed=1)[1].scan(torch.zeros(()), running_sum).assert_cardinality(4),
        DOCUMENTS.pack(4).unbatch(),
        DOCUMENTS.padded_batch(2, padding_values=-1),
        DOCUMENTS.bucket_by_sequence_length(length, [3], [2, 2]),
        DOCUMENTS.batch_by_size(length, 6, 4, collate_fn=length),
    ],
)
def test_a_rebuilt_pipeline_is_the_same(dataset):
    graph = tp.to_graph(dataset)
    rebuilt = tp.from_graph(graph)
    assert tp.to_graph(rebuilt) == graph
    assert (rebuilt.node.fingerprint, rebuilt.element_spec) == (dataset.node.fingerprint, dataset.element_spec)
    assert same(list(rebuilt.prefetch()), first := list(dataset))
    assert same(check_resume(lambda: tp.from_graph(graph)), first)


def test_a_graph_is_readable_and_repeatable():
    graph = tp.to_graph(tp.range(5).map(add).shuffle(3, seed=1))
    assert graph == tp.to_graph(tp.range(5).map(add).shuffle(3, seed=1))
    saved = json.loads(graph)
    assert saved["version"] == 1 and [step["op"] for step in saved["steps"]] == ["range", "map", "shuffle"]
    assert saved["steps"][1]["arguments"]["fn"] == {"function": "graph.add"}


@pytest.mark.parametrize(
    "value",
    [
        (None, True, 2**70, float("nan"), float("-inf"), "é\ud800", b"\0\xff", bytearray(b"a"), 1j, range(1, 9, 2)),
        ({1: [(), {}], (2, 3): {4}, "pickle": frozenset("a")}, Path("a/b"), torch.half, torch.device("cuda", 1)),
        (torch.arange(6).reshape(2, 3).T, torch.ones(2, dtype=torch.bfloat16), torch.tensor(True), torch.zeros(0, 3)),
        (torch.tensor([1j]).conj(), torch.ones(2, requires_grad=True), torch.ones(3)[1:].expand(2, 2)),
        (np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(["a", "bc"]), np.zeros((0, 2)), np.array(1.5)),
        (np.float32(1), np.str_("a"), np.dtype("u2"), np.zeros(2, "i4,f8"), np.array([None, "a"], object)),
        [Ragged(torch.ones(3), torch.tensor([0, 1])), tp.Spec((None, 2), np.float32), tp.Spec((), bytes)],
    ],
)
def test_plain_values_need_no_trust(value):
    assert same(again(tp.from_tensors(value)).node.tensors, value)


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Private(Range):
    token: str = dataclasses.field(metadata=SECRET)


@pytest.mark.parametrize(
    "dataset",
    [
        tp.range(3).map(lambda x: x * 2),
        tp.range(3).map(abs),
        tp.range(3).map(partial(add, amount=np.int64(2))).map(partial(pow, 2)),
        tp.from_tensors(Point(1, 2)),
        tp.from_sequence(collections.deque("ab")),
        tp.Dataset(Private(0, 3, 1, "")),
    ],
)
def test_anything_else_needs_trust(dataset):
    with pytest.raises(tp.GraphError, match="trusted=True"):
        again(dataset)
    assert same(list(again(dataset, trusted=True)), list(dataset))


def test_an_untrusted_pickle_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    payload = {"pickle": ["x", base64.b64encode(pickle.dumps(Touch())).decode()]}
    for graph in (holding([payload]), edited(tp.range(1), **{"class": payload})):
        with pytest.raises(tp.GraphError, match="trusted=True"):
            tp.from_graph(graph)
    assert not (tmp_path / "ran").exists()
    tp.from_graph(holding([payload]), trusted=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "value",
    [
        {"function": "this.s"},
        {"type": "this.Anything"},
        {"reader": "from_graph"},
        {"dtype": "torch.load"},
        {"value": ["this.Anything", {}]},
        {"value": ["core.context.Run", {"seed": 0, "epoch": 0, "owner": 0}]},
        {"value": ["ops.range.dataclass", {}]},
        {"value": ["core.spec.Spec", {"__class__": None}]},
        {"array": [{"numpy dtype": "O"}, [1], "AAAAAAAAAAA="]},
        {"tensor": ["torch.int8", [10**12], "cpu", False, "AA=="]},
        {"tuple": {"range": [0, 10**12]}},
        {"bytes": 10**12},
        {"step": 0},
        {"device": "nowhere"},
        {},
    ],
)
def test_a_graph_names_only_what_is_known(value):
    with pytest.raises(tp.GraphError, match="from_tensors"):
        tp.from_graph(holding(value))
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "changes",
    [
        {"arguments": {"input": {"step": 0}, "count": 1, "fingerprint": "0"}},
        {"arguments": {"input": {"step": 0}, "count": "1"}},
        {"arguments": {"input": 0, "count": 1}},
        {"arguments": {}},
        {"class": "core.spec.Spec", "arguments": {}},
    ],
)
def test_a_step_takes_only_its_own_fields(changes):
    with pytest.raises(tp.GraphError, match=r"take \(step 1\)"):
        tp.from_graph(edited(tp.range(3).take(1), **changes))


def test_bytes_that_are_no_graph_are_refused():
    graph = tp.to_graph(tp.range(3).batch(2))
    cut = [graph[:n] for n in range(len(graph) - 1)]
    others = [b"[]", b"{}", b"\xff\xfe\0", b"[" * 10**6, pickle.dumps([1]), graph.replace(b"null", b"-1", 1)]
    for data in [*cut, *others, b'{"format": "torch_poc graph", "version": 1, "steps": [3]}']:
        with pytest.raises(tp.GraphError):
            tp.from_graph(data)
    with pytest.raises(tp.GraphError, match="version 2"):
        tp.from_graph(graph.replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(TypeError, match="bytes"):
        tp.from_graph("graph.json")


def test_every_step_of_the_package_can_be_named():
    catalog._import_own_modules()
    kinds = [Node]
    for kind in kinds:
        kinds += [sub for sub in kind.__subclasses__() if re.match(r"torch_poc\.(?!loader)", sub.__module__)]
        assert catalog.class_named(catalog.name_of(kind)) is kind
    assert len(kinds) > 20


def test_secrets_are_never_written():
    inner = tp.Dataset(Private(0, 3, 1, "hunter2"))
    for dataset in (inner, tp.range(1).interleave(lambda _: inner)):
        rebuilt = again(dataset, trusted=True)
        assert list(rebuilt) == [0, 1, 2] and rebuilt.node.fingerprint == dataset.node.fingerprint
        assert b"hunter2" not in pickle.dumps(rebuilt) + tp.to_graph(dataset) + repr(dataset).encode()
        assert b"hunter2" in pickle.dumps(dataset)
    reader = partial(tp.read_tokens, length=2, storage_options={"key": "hunter2"})
    assert b"hunter2" not in tp.to_graph(tp.range(1).interleave(reader))


def test_what_cannot_be_written_names_its_step():
    lock = threading.Lock()
    with pytest.raises(tp.GraphError, match=r"filter.*lock"):
        tp.to_graph(tp.range(3).filter(lambda _: lock.locked()).batch(2))


@pytest.mark.parametrize("save", [tp.to_graph, lambda dataset, **policy: iter(dataset).state_dict(**policy)])
@pytest.mark.parametrize(
    ("dataset", "step"),
    [
        (tp.from_generator(partial(range, 3)), "from_generator"),
        (tp.range(3).map(counter).batch(2), "map.*counter"),
        (tp.range(3).filter(partial(counter, scale=2)), "filter"),
    ],
)
def test_external_state_policies(save, dataset, step):
    with pytest.warns(tp.ExternalStateWarning, match=step) as caught:
        save(dataset)
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match=step):
        save(dataset, external_state="fail")
    with pytest.raises(ValueError, match="must be"):
        save(tp.range(3), external_state="never")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        save(dataset, external_state="ignore")
        save(tp.range(3).map(add), external_state="fail")


def test_a_checkpoint_sees_external_state_in_an_inner_dataset():
    iterator = iter(tp.range(2).interleave(lambda _: tp.range(9).map(counter)))
    next(iterator)
    with pytest.raises(tp.CheckpointError, match="counter"):
        iterator.state_dict("fail")


def test_strip_devices():
    placed = tp.range(4).batch(2).map(add).to("cuda:3")
    assert again(placed).node.device == torch.device("cuda:3")
    stripped = again(placed, strip_devices=True)
    assert plain(list(stripped)) == [[1, 2], [3, 4]] and stripped.node.fingerprint == placed.node.fingerprint
    kept = again(tp.range(4).batch(2).to("cuda").to("meta").take(1).map(add).to("cuda"), strip_devices=True)
    assert [batch.device.type for batch in kept] == ["meta"]
    assert next(iter(again(tp.range(4).batch(2).map(add, device="meta"), strip_devices=True))).is_meta


def test_names_are_part_of_a_checkpoint():
    state = iter(tp.range(3).map(partial(add, amount=1))).state_dict()
    iter(tp.range(3).map(add)).load_state_dict(state)
    with pytest.raises(tp.CheckpointError, match=r"graph\.add"):
        iter(tp.range(3).map(rows)).load_state_dict(state)


def test_a_name_is_not_taken_twice_but_a_definition_may_be_run_again():
    with pytest.raises(ValueError, match="already"):
        tp.register_function("graph.add", rows)
    with pytest.raises(TypeError, match="name comes first"):
        tp.register_function(add)
    for factor in (2, 3):
        exec(f"@tp.register_function('graph.cell')\ndef f(x): return {factor} * x", cell := {"tp": tp})
    assert list(again(tp.range(2).map(cell["f"]))) == [0, 3]


def test_a_registration_reaches_spawned_workers():
    fn = tp.register_function("graph.local", lambda x: x)
    pickled, fingerprint = pickle.dumps(tp.range(3).map(fn)), tp.range(3).map(fn).node.fingerprint
    del functions.by_name["graph.local"]
    assert pickle.loads(pickled).node.fingerprint == fingerprint


def test_steps_that_unpickle_as_they_run_need_trust(tmp_path):
    carried = tp.from_tensors({"__key__": "a", "pkl": pickle.dumps(7)}).decode(allow_pickle=True)
    for dataset in (carried, tp.range(3).cache(tmp_path / "cache")):
        with pytest.raises(tp.GraphError, match=r"unpickles.*trusted=True"):
            again(dataset)
        assert list(again(dataset, trusted=True)) == list(dataset)


def test_listed_urls_and_partials_in_closures_lose_their_credentials():
    url = Url.of("http://127.0.0.1:1/a.txt?signature=hunter2", None)
    assert b"hunter2" not in tp.to_graph(tp.from_tensor_slices([url]))
    reader = partial(tp.read_lines, storage_options={"key": "hunter2"})
    rebuilt = again(tp.range(1).map(lambda _: reader), trusted=True)
    assert next(iter(rebuilt)).keywords == {}
