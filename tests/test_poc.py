import itertools
import os

import numpy as np
import pytest
import torch
from helpers import plain, text_of

import torch_poc as tp
from torch_poc import native
from torch_poc.testing import check_resume

MARKS = {"cpu": 666, "cuda": 777}
HOLD = [torch.half, torch.float, torch.double, torch.int16, torch.int32, torch.int64]
HOLD += [torch.uint16, torch.uint32, torch.uint64]
TOO_SMALL = [torch.bool, torch.int8, torch.uint8, torch.bfloat16]
each_kernel = pytest.mark.parametrize("kernel", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.mark.parametrize(
    "places",
    [
        pytest.param(p, marks=[pytest.mark.gpu] * ("cuda" in p), id="-".join(p))
        for p in itertools.product(MARKS, repeat=3)
    ],
)
def test_every_combination_of_devices(places):
    source, target, kernel = places
    data = (torch.arange(6.0, device=source).view(2, 3), {"other": torch.arange(2, device=source)})
    ds = tp.from_tensor_slices(data).poc(*(place.replace("cuda", "gpu") for place in places))
    elements = check_resume(ds)
    assert plain(elements) == [[[MARKS[kernel], 1, 2], {"other": 0}], [[MARKS[kernel], 4, 5], {"other": 1}]]
    assert {t.device.type for first, rest in elements for t in (first, rest["other"])} == {target}
    assert len(ds) == 2


@each_kernel
@pytest.mark.parametrize("dtype", HOLD)
def test_dtypes_and_strides_and_the_source_stays(kernel, dtype):
    first = torch.arange(12).view(3, 4).to(dtype)[1:, 1::2].t()
    others = [torch.ones(2).to(other) for other in HOLD + TOO_SMALL]
    ((marked, *rest),) = tp.from_sequence([(first, *others)]).poc("cpu", kernel, kernel)
    assert marked.dtype == dtype and marked.tolist() == [[MARKS[kernel], 9], [7, 11]] and first[0, 0].item() == 5
    assert [(t.dtype, t.tolist()) for t in rest] == [(t.dtype, t.tolist()) for t in others]


@each_kernel
def test_only_one_value_of_an_expanded_tensor_is_marked(kernel):
    assert plain(list(tp.from_sequence([torch.ones(1).expand(3)]).poc("cpu", "cpu", kernel))) == [[MARKS[kernel], 1, 1]]


@pytest.mark.parametrize("dtype", TOO_SMALL)
def test_a_dtype_that_cannot_hold_the_mark(dtype):
    with pytest.raises(TypeError, match=rf"{dtype}.*cannot hold 666"):
        list(tp.from_tensors(torch.ones(2, dtype=dtype)).poc("cpu", "cpu", "cpu"))


def test_arrays_numbers_and_things_that_cannot_be_marked():
    def run(element, *places, **options):
        return plain(list(tp.from_sequence([element]).poc(*places or ["cpu"] * 3, **options)))

    assert run((3, np.zeros(2))) == [[3, [666, 0]]] and run(3) == [666]
    with pytest.raises(ValueError, match="empty"):
        run(torch.zeros(0, 2))
    with pytest.raises(TypeError, match="no tensor"):
        run("text")
    with pytest.raises(ValueError, match=r"input_device is cuda.*, but the input is on cpu"):
        run(torch.zeros(1), "gpu", "cpu", "cpu")
    assert run(torch.zeros(1), "gpu", "cpu", "cpu", fail_on_device_mismatch=False) == [[666]]
    with pytest.raises(ValueError, match="'tpu9' is not a device"):
        run(3, "cpu", "tpu9", "cpu")


@pytest.mark.parametrize(
    ("spec", "error"),
    [
        ([tp.Spec((None, 3), torch.float32), tp.Spec(None, torch.int64)], None),
        ([tp.Spec((None, 3), torch.float32)], "1 components"),
        ([tp.Spec((None, 3), torch.float64), tp.Spec()], "dtype"),
        ([tp.Spec((None, 4)), tp.Spec()], "shape"),
    ],
)
def test_output_spec(spec, error):
    ds = tp.from_tensors((torch.zeros(2, 3), torch.arange(2))).poc("cpu", "cpu", "cpu", spec)
    if error is None:
        assert len(list(ds)) == 1 and ds.element_spec == tuple(spec)
    else:
        with pytest.raises((TypeError, ValueError), match=error):
            list(ds)


def test_checkpoints_are_its_inputs():
    next(iterator := iter(tp.range(6).batch(2)))
    (resumed := iter(tp.range(6).batch(2).poc("cpu", "cpu", "cpu"))).load_state_dict(iterator.state_dict())
    assert plain(list(resumed)) == [[666, 3], [666, 5]]


def test_without_the_cuda_kernels_the_error_says_how_to_get_them(monkeypatch, tmp_path):
    assert native.has_cuda_kernels() or os.environ.get("TORCH_POC_CUDA") != "1"
    monkeypatch.setattr(native, "_CUDA_LIBRARY", tmp_path / "none")
    native.cuda_library.cache_clear()
    with pytest.raises(RuntimeError, match="nvcc"):
        list(tp.range(2).poc("cpu", "cpu", "gpu"))


@pytest.mark.gpu
def test_the_kernel_runs_on_the_current_stream_and_waits_for_no_other():
    data, busy = torch.zeros(4, 8, device="cuda"), torch.cuda.Stream()
    list(tp.from_sequence(data).poc("cuda", "cuda", "cuda"))
    with torch.cuda.stream(side := torch.cuda.Stream()):
        list(tp.from_sequence(data).map(lambda x: x + 1).poc("cuda", "cuda", "cuda"))
        torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(2_000_000_000)
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        found = [x.tolist() for x in tp.from_sequence(data).map(lambda x: x + 1).poc("cuda", "cpu", "cuda")]
    assert found == [[777] + [1] * 7] * 4 and not busy.query()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_cuda_error_names_the_step(monkeypatch):
    monkeypatch.setattr(native.cuda_library(), "tp_poc", lambda *arguments: 98)
    with pytest.raises(RuntimeError, match=r"CUDA error.*invalid device function") as caught:
        list(tp.range(2).poc("cpu", "cpu", "cuda"))
    assert "in poc(" in text_of(caught.value)
