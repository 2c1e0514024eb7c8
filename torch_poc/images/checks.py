"""Checks of decode_image's arguments. Each gives its value in one plain form."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torch_poc.core.errors import integer

MOST_PIXELS = 700_000_000
"""The kernels count an image's values in 31 bits."""
_LONGEST_SIDE = 16_384


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"decode_image: {name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def bounded(name: str, value: Any, least: int, most: int) -> int:
    if (number := integer("decode_image", name, value, least)) > most:
        raise ValueError(f"decode_image: {name} must be at most {most:,}, not {number:,}.")
    return number


def size(value: Any) -> tuple[int, ...]:
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2:
        raise ValueError(f"decode_image: size must be a side, or a height and a width, not {value!r}.")
    return tuple(bounded("size", side, 1, _LONGEST_SIDE) for side in sides)


def resize(value: Any, side: int) -> int:
    return round(side * 256 / 224) if value is None else bounded("resize", value, side, 2 * _LONGEST_SIDE)


def numbers(name: str, value: Any, count: int, wanted: str, valid: Callable[[float], bool]) -> tuple[float, ...]:
    try:
        found = tuple(np.broadcast_to(np.asarray(value, float).ravel(), count).tolist())
    except (TypeError, ValueError):
        found = (math.nan,)
    if not all(math.isfinite(number) and valid(number) for number in found):
        raise ValueError(f"decode_image: {name} must be {wanted}, not {value!r}.")
    return found


def channels(name: str, value: Any, wanted: str, valid: Callable[[float], bool]) -> tuple[float, ...] | None:
    return None if value is None else numbers(name, value, 3, f"one or three {wanted}", valid)


def interval(name: str, value: Any) -> tuple[float, ...]:
    ends = numbers(name, value, 2, "two positive numbers", lambda x: x > 0)
    if ends[0] > ends[1]:
        raise ValueError(f"decode_image: {name} must have its least value first, not {value!r}.")
    return ends
