import collections
import dataclasses
import gc
import threading
import weakref
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from helpers import ROOT, fails_on, plain, run_python

import torch_poc as tp
from torch_poc.core import tree
from torch_poc.core.ragged import Ragged
from torch_poc.testing import Raised, check_resume, outcomes, same


@dataclasses.dataclass
class Box:
    values: np.ndarray


def unbox(box):
    return torch.tensor(box.values)


tp.register_device("box", lambda tensor: Box(tensor.numpy().copy()), unbox)
tp.register_device("list", torch.Tensor.tolist, torch.tensor)
tp.register_device("negated", torch.neg, torch.neg)
tp.register_device("array", torch.Tensor.numpy, torch.from_numpy)
tp.register_device("same", lambda tensor: tensor, lambda tensor: tensor)
DEVICES = ["cpu", "box", "list", "negated", "array", "same", pytest.param("cuda", marks=pytest.mark.gpu)]


def sample():
    return {"x": (torch.arange(3), [torch.ones(2)]), "name": "a", "rows": Ragged(torch.ones(2), torch.tensor([0]))}


@pytest.mark.parametrize("first", DEVICES)
@pytest.mark.parametrize("second", DEVICES)
def test_copy_between_any_two_devices(first, second):
    there = tp.copy_to(tp.copy_to(original := sample(), first), second)
    for back in (tp.copy_to(there, "cpu"), tp.resolve(there), tp.resolve(there, mirror=True), original):
        assert same(back, sample())


def test_a_custom_value_is_what_to_device_gave_and_moves_once():
    box = tp.copy_to(np.arange(2), "box")
    assert type(box) is Box and tp.copy_to(box, "box") is box
    assert tp.copy_to(Box(box.values + 1), "cpu").tolist() == [1, 2]
    assert tp.copy_to(box, "meta").is_meta
    assert tp.copy_to(torch.ones(1), "negated").item() == -1


def test_devices_that_share_a_class():
    @dataclasses.dataclass
    class Held:
        tensor: torch.Tensor

    tp.register_device("plus one", lambda t: Held(t + 1), lambda held: held.tensor - 1)
    tp.register_device("plus two", lambda t: Held(t + 2), lambda held: held.tensor - 2)
    assert tp.copy_to(tp.copy_to(torch.zeros(1), "plus one"), "plus two").tensor.item() == 2
    with pytest.raises(ValueError, match="cannot tell"):
        tp.resolve(Held(torch.zeros(1)))


def test_names_are_checked():
    for use in (lambda: tp.copy_to(1, "bocks"), lambda: tp.range(1).to("bocks")):
        with pytest.raises(ValueError, match=r'bocks.*"cpu".*"box"'):
            use()
    for name in ("cuda", "GPU", "cuda:1", "box"):
        with pytest.raises(ValueError, match=name):
            tp.register_device(name, abs, abs)


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_pipelines_take_custom_devices_in_both_directions(executor):
    boxed = tp.range(6).batch(2).map(abs, 2, executor=executor).to("box").prefetch()
    assert [box.values.tolist() for box in boxed] == [[0, 1], [2, 3], [4, 5]]
    assert plain(check_resume(boxed.to("list").to("cpu"))) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [range(4), tp.range(4).map(abs)])
def test_the_loader_takes_custom_devices_in_both_directions(dataset, workers):
    boxes = list(tp.DataLoader(dataset, batch_size=2, num_workers=workers, device="box"))
    assert [box.values.tolist() for box in boxes] == [[0, 1], [2, 3]]
    for source in (boxes, tp.from_sequence(boxes).map(lambda box: box)):
        back = tp.DataLoader(source, batch_size=None, num_workers=workers, device="cpu")
        assert same(list(back), [torch.tensor([0, 1]), torch.tensor([2, 3])])


def test_a_custom_device_travels_in_a_graph_by_name():
    assert type(next(iter(tp.from_graph(tp.to_graph(tp.range(2).batch(2).to("box")))))) is Box


def test_resolve_leaves_host_tensors_and_waits_for_futures():
    tensor, slow, inner = torch.ones(2), Future(), torch.futures.Future()
    assert tp.resolve(tensor) is tensor and tp.resolve([tensor], mirror=True)[0] is tensor
    inner.set_result(tp.copy_to(tensor, "box"))
    threading.Timer(0.05, slow.set_result, [{"inner": [inner]}]).start()
    assert same(tp.resolve((slow, "a")), ({"inner": [tensor]}, "a"))
    assert tp.resolve(iter(tp.range(2).batch(2).to("box")).next_async()).tolist() == [0, 1]
    (failed := Future()).set_exception(KeyError("lost"))
    with pytest.raises(KeyError, match="lost"):
        tp.resolve(failed)


@pytest.mark.parametrize("device", ["box", "negated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mirror_is_copied_once_and_lives_as_long_as_its_tensor(device):
    there = tp.copy_to(torch.ones(2, requires_grad=device != "box"), device)
    assert tp.resolve(there) is not tp.resolve(there)
    mirror = weakref.ref(tp.resolve(there, mirror=True))
    assert tp.resolve(there, mirror=True) is mirror() and mirror().tolist() == [1, 1]
    del there
    gc.collect()
    assert mirror() is None


def test_a_mirror_follows_a_change_in_place():
    there = tp.copy_to(torch.ones(1), "negated")
    tp.resolve(there, mirror=True)
    assert tp.resolve(there.mul_(2), mirror=True).item() == 2


def test_resolve_fetches_remote_references_and_refuses_dtensors(tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    script = """if True:
        import sys, pytest, torch, torch_poc as tp
        from torch import distributed
        from torch.distributed import rpc
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        distributed.init_process_group("gloo", f"file://{sys.argv[1]}/group", rank=0, world_size=1)
        spread = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])
        with pytest.raises(TypeError, match="full_tensor"):
            tp.resolve({"x": spread})
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{sys.argv[1]}/rpc", num_worker_threads=2)
        rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
        call = "only", abs, (torch.ones(2),)
        handles = [spread.full_tensor(), rpc.remote(*call), rpc.rpc_async(*call)]
        print([tensor.tolist() for tensor in tp.resolve(handles)])
        rpc.shutdown()
        distributed.destroy_process_group()"""
    assert run_python("-c", script, tmp_path, cwd=ROOT).splitlines()[-1] == str([[1.0, 1.0]] * 3)


Pair = collections.namedtuple("Pair", "tokens length")


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("calls", [None, 2])
@pytest.mark.parametrize(
    ("shape", "kept"),
    [
        (lambda x, n: {"x": x, "length": n}, "length"),
        (lambda x, n: {"x": x, "meta": {"length": n}}, ["meta.length"]),
        (lambda x, n: {"x": x, "meta": {"length": n}}, ["length"]),
        (lambda x, n: {"x": x, "meta": {"length": n}}, ["meta"]),
        (lambda x, n: ((x, x), n), [1]),
        (Pair, ["length"]),
    ],
)
def test_keep_on_host(device, calls, shape, kept):
    elements = tp.range(200).map(lambda i: shape(torch.full((3,), i), i), calls, executor="processes")
    batches = [tree.leaves(batch) for batch in elements.batch(2).to(device, keep_on_host=kept)]
    assert {leaf.device.type for leaves in batches for leaf in leaves[:-1]} == {device}
    assert [leaves[-1].device.type for leaves in batches] == ["cpu"] * 100
    assert torch.cat([leaves[-1] for leaves in batches]).tolist() == list(range(200))


def test_keep_on_host_resumes_and_passes_errors_on():
    elements = tp.range(4).map(fails_on(2)).map(lambda i: {"x": np.array(i), "n": np.array(i)})
    found = check_resume(elements.to("negated", keep_on_host=["n"]))
    assert plain(found) == [{"x": 0, "n": 0}, {"x": -1, "n": 1}, Raised(ValueError), {"x": -3, "n": 3}]


def test_keep_on_host_refuses_an_unknown_field():
    dataset = tp.from_tensor_slices({"length": [1, 2]})
    with pytest.raises(ValueError, match=r"\['len'\].*\['length'\]"):
        dataset.to("meta", keep_on_host=["len"])
    assert outcomes(iter(dataset.map(dict).to("meta", keep_on_host=["len"]))) == [Raised(ValueError)] * 2
