"""The global generators of `random`, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torch_poc.core.context import Context
from torch_poc.core.node import Node


def get_states() -> tuple[Any, ...]:
    """As numbers, tuples and bytes, which compare by value and pass `torch.load(weights_only=True)`."""
    name, words, *rest = np.random.get_state()
    return random.getstate(), (name, words.tobytes(), *rest), torch.get_rng_state().numpy().tobytes()  # type: ignore[attr-defined]


def set_states(states: tuple[Any, ...]) -> None:
    python, (name, words, *rest), torch_state = states
    random.setstate(python)
    numpy_state: Any = (name, np.frombuffer(words, np.uint32), *rest)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch.frombuffer(bytearray(torch_state), dtype=torch.uint8))


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserved() -> Iterator[None]:
    states = get_states()
    try:
        yield
    finally:
        set_states(states)


def must_check(ctx: Context, fn: object) -> bool:
    """Whether `fn` decides a stream that several processes must agree on, and has not been watched yet."""
    return ctx.run.replicated and getattr(fn, "__code__", type(fn)) not in ctx.run.checked


@contextmanager
def forbidden(ctx: Context, node: Node, fn: object) -> Iterator[None]:
    """Refuse the pipeline if the calls to `fn` in this block draw from a global generator."""
    turn, before = ctx.run.turn, get_states()
    yield
    if get_states() != before:
        if ctx.background and not (turn % 2 and turn == ctx.run.turn):
            return  # The training loop ran meanwhile, and the draws may be its own. Watch the next block.
        raise RuntimeError(
            f"{node.label()}: the function draws from a global random generator, at or before a step that selects "
            "elements by value. Each worker or rank would compute another stream, and samples would be lost or "
            "repeated. Draw in random_map(fn, seed), which is keyed by position."
        )
    ctx.run.checked.add(getattr(fn, "__code__", type(fn)))
