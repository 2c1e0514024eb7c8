import asyncio
import multiprocessing
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
from helpers import eventually, fails_on

import torch_poc as tp
from torch_poc.testing import Raised, outcomes

PAIRS = (tp.Spec((None, 3), torch.float32), tp.Spec((None,), torch.int64))


def pairs(width=3, dtype=torch.float32):
    return tp.from_tensor_slices((torch.zeros(4, width, dtype=dtype), torch.arange(4))).batch(2)


def in_threads(fn, count=8):
    barrier = threading.Barrier(count)

    def run(_):
        barrier.wait()
        return fn()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def gated(count):
    """An iterator whose elements wait for an event."""
    gate = threading.Event()
    return iter(tp.range(count).map(lambda x: gate.wait(30) and x)), gate


def test_uninitialised_is_not_the_end():
    iterator = tp.Iterator()
    for use in (iterator.__next__, iterator.reset, iterator.state_dict, lambda: iterator.next_async().result()):
        with pytest.raises(tp.UninitializedError):
            use()
    assert not issubclass(tp.UninitializedError, StopIteration)


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        (tp.range(3), ValueError, "2 components"),
        (pairs(dtype=torch.float64), TypeError, "dtype"),
        (pairs(width=4), ValueError, "shape"),
        ([1, 2], TypeError, "tp.Dataset"),
    ],
)
def test_a_refused_initialize_leaves_the_old_binding(dataset, error, message):
    iterator = tp.Iterator(PAIRS)
    iterator.initialize(pairs())
    next(iterator)
    with pytest.raises(error, match=message):
        iterator.initialize(dataset)
    assert [labels.tolist() for _, labels in iterator] == [[2, 3]]


def test_the_end_stays_until_reset_or_initialize():
    dataset = tp.range(20).shuffle(seed=0)
    iterator = iter(dataset)
    first = list(iterator)
    assert list(iterator) == []
    iterator.reset()
    assert list(iterator) == first
    iterator.initialize(dataset)
    assert sorted(second := list(iterator)) == sorted(first) and second != first


def test_close_frees_threads_and_processes():
    threads, children = set(threading.enumerate()), set(multiprocessing.active_children())
    iterator = iter(tp.range(10**6).map(abs, 2, executor="processes").prefetch(2))
    assert iterator.next_async().result() == 0
    assert len(set(threading.enumerate()) - threads) >= 2
    iterator.close()
    assert set(threading.enumerate()) <= threads and set(multiprocessing.active_children()) <= children
    with pytest.raises(tp.UninitializedError):
        next(iterator)
    iterator.initialize(tp.range(2))
    assert iterator.next_async().result() == 0


def test_one_shot_calls_its_factory_once_at_first_use():
    calls = []

    def factory():
        calls.append(1)
        time.sleep(0.05)
        return tp.range(1000)

    iterator = tp.Iterator.one_shot(factory)
    assert not calls
    assert sorted(x for part in in_threads(lambda: list(iterator)) for x in part) == list(range(1000))
    iterator.reset()
    assert next(iterator) == 0 and calls == [1]


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_a_failed_factory_is_not_called_again(raised, seen):
    calls = []

    def factory():
        calls.append(1)
        raise raised

    iterator = tp.Iterator.one_shot(factory)
    for _ in range(2):
        with pytest.raises(seen):
            next(iterator)
    assert calls == [1]


def test_one_shot_restores_checks_its_spec_and_closes_unused():
    first, second = (tp.Iterator.one_shot(lambda: tp.range(3)) for _ in range(2))
    next(first)
    second.load_state_dict(first.state_dict())
    assert list(second) == [1, 2]
    with pytest.raises(ValueError, match="components"):
        next(tp.Iterator.one_shot(lambda: tp.range(3), PAIRS))
    unused = tp.Iterator.one_shot(pytest.fail)
    unused.close()
    with pytest.raises(tp.UninitializedError):
        next(unused)


def test_next_async_does_not_block_and_keeps_order():
    iterator, gate = gated(50)
    futures = [iterator.next_async() for _ in range(52)]
    assert isinstance(futures[0], Future) and not any(future.done() for future in futures)
    gate.set()
    assert [future.result() for future in futures[:50]] == list(range(50))
    for future in futures[50:]:
        with pytest.raises(StopIteration):
            future.result()


def test_later_calls_come_after_requests():
    iterator = iter(tp.range(10_000))
    for start in range(0, 3000, 3):
        futures = [iterator.next_async(), iterator.next_async()]
        assert [next(iterator), *[future.result() for future in futures]] == [start + 2, start, start + 1]
    iterator.next_async()
    restored = iter(tp.range(10_000))
    restored.load_state_dict(iterator.state_dict())
    assert next(restored) == 3001


def test_an_error_fails_only_its_own_future():
    iterator = iter(tp.range(3).map(fails_on(1)))
    first, second, third = (iterator.next_async() for _ in range(3))
    assert (first.result(), type(second.exception()), third.result()) == (0, ValueError, 2)


def test_a_cancelled_request_takes_no_element():
    iterator, gate = gated(3)
    first, second, third = (iterator.next_async() for _ in range(3))
    assert second.cancel()
    gate.set()
    assert [first.result(), third.result(), next(iterator)] == [0, 1, 2]


def test_close_cancels_waiting_requests():
    iterator, gate = gated(3)
    first, second = iterator.next_async(), iterator.next_async()
    assert eventually(first.running)
    second.add_done_callback(lambda _: gate.set())
    iterator.close()
    assert second.cancelled() and first.done()


def test_a_callback_may_use_the_iterator():
    iterator, gate = gated(3)
    states = Future()
    iterator.next_async().add_done_callback(lambda _: states.set_result(iterator.state_dict()))
    second = iterator.next_async()
    gate.set()
    assert second.result(10) == 1
    iterator.load_state_dict(states.result())
    assert list(iterator) == [1, 2]


def test_async_for_and_await():
    async def read(iterator):
        return [x async for x in iterator]

    async def main():
        iterator = iter(tp.range(5000).map(abs))
        assert await iterator.next_async() == 0
        parts = await asyncio.gather(*[read(iterator) for _ in range(4)])
        assert sorted(x for part in parts for x in part) == list(range(1, 5000))
        for end in (iterator.next_async(), asyncio.wrap_future(iterator.next_async())):
            with pytest.raises(StopAsyncIteration):
                await asyncio.wait_for(end, 10)
        assert await read(iter(tp.range(100))) == list(range(100))

    asyncio.run(main())


@pytest.mark.parametrize("bad", [(), (0,)])
def test_a_timeout_loses_neither_element_nor_error(bad):
    gate = threading.Event()
    dataset = tp.range(3).map(lambda x: gate.wait(30) and fails_on(*bad)(x))

    async def main(iterator):
        with pytest.raises(asyncio.TimeoutError):  # The loop runs on while the element is loaded.
            await asyncio.wait_for(anext(iterator), 0.05)
        gate.set()

    asyncio.run(main(iterator := iter(dataset)))
    restored = iter(dataset)
    restored.load_state_dict(iterator.state_dict())
    assert outcomes(iterator) == outcomes(restored) == [Raised(ValueError) if bad else 0, 1, 2]


def test_handles_of_one_name_share_a_position():
    first, second, other = (tp.Iterator(shared_name=name) for name in ("a", "a", "b"))
    first.initialize(tp.range(4))
    assert [next(first), next(second), next(tp.Iterator(shared_name="a"))] == [0, 1, 2]
    del first, second
    for unbound in (other, tp.Iterator(shared_name="a")):
        with pytest.raises(tp.UninitializedError):
            next(unbound)


def test_a_conflicting_spec_is_refused():
    loose = tp.Iterator((tp.Spec(), tp.Spec()), "specs")
    exact = tp.Iterator(PAIRS, "specs")
    with pytest.raises(ValueError, match=r"shared_name='specs'.*shape"):
        tp.Iterator((tp.Spec((None, 4)), tp.Spec()), "specs")
    with pytest.raises(ValueError, match="shape"):
        loose.initialize(pairs(width=4))
    loose.initialize(pairs())
    assert len(list(exact)) == 2
    bound = tp.Iterator(shared_name="bound")
    bound.initialize(tp.range(2))
    with pytest.raises(TypeError, match="dtype"):
        tp.Iterator(tp.Spec((), torch.float32), "bound")
    assert list(bound) == [0, 1]


def test_threads_get_each_element_and_error_once(random_blocks):
    iterator = tp.Iterator(shared_name="threads")
    iterator.initialize(tp.range(5000).map(fails_on(7, 8, 4000)))
    found = [x for part in in_threads(lambda: outcomes(tp.Iterator(shared_name="threads"))) for x in part]
    assert found.count(Raised(ValueError)) == 3
    assert sorted(x for x in found if type(x) is int) == sorted(set(range(5000)) - {7, 8, 4000})
