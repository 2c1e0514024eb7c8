"""The functions that make one dataset of several."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch_poc.core import tree
from torch_poc.core.errors import integer
from torch_poc.dataset import Dataset
from torch_poc.dataset.combining import combined, node_of
from torch_poc.ops.mixing import Choose, Sample
from torch_poc.ops.zip import Zip


def zip(*datasets: Any) -> Dataset[Any]:
    """Tuples of one element from each dataset, until the shortest ends. One tuple or dict of datasets gives such.

    Example:
        >>> list(tp.zip({"x": tp.range(2), "y": tp.range(5, 9)}))
        [{'x': 0, 'y': 5}, {'x': 1, 'y': 6}]
    """
    given = datasets[0] if len(datasets) == 1 else datasets
    given = tuple(given) if isinstance(given, list) else given
    if not tree.leaves(given):
        raise ValueError("zip: give at least one dataset.")
    return combined(Zip(tree.map_leaves(lambda dataset: node_of("zip", dataset), given)), tree.leaves(given))


def choose_from_datasets(
    datasets: Sequence[Dataset[Any]], choice_dataset: Dataset[Any], stop_on_empty_dataset: bool = True
) -> Dataset[Any]:
    """The next element of `datasets[choice]`, for each choice.

    Args:
        stop_on_empty_dataset: Whether choosing a dataset that has run out ends the stream, or is passed over.

    Example:
        >>> list(tp.choose_from_datasets([tp.range(9), tp.range(10, 19)], tp.from_tensor_slices([1, 1, 0])))
        [10, 11, 0]
    """
    name, datasets = "choose_from_datasets", _listed("choose_from_datasets", datasets)
    nodes = tuple(node_of(name, dataset) for dataset in datasets)
    step = Choose(node_of(name, choice_dataset), nodes, bool(stop_on_empty_dataset))
    return combined(step, [*datasets, choice_dataset])


def sample_from_datasets(
    datasets: Sequence[Dataset[Any]] | Mapping[str, Dataset[Any]],
    weights: Sequence[float] | Mapping[str, float] | None = None,
    seed: int | None = None,
    stop_on_empty_dataset: bool = False,
    rerandomize_each_iteration: bool = True,
) -> Dataset[Any]:
    """Each element from a dataset drawn at random. Every dataset keeps its own order.

    Args:
        datasets: A list, or a dict by name. A checkpoint keeps each one's position under its name.
        weights: Relative chances, as a list or by name; equal by default. A dataset of weight 0 is never read.
        seed: Selects the draws. Without one, a seed is drawn once from torch's generator.
        stop_on_empty_dataset: Whether drawing a dataset that has run out ends the stream. If not, the others go
            on in the same proportions. To keep the mixture for ever, `repeat` each.
        rerandomize_each_iteration: False draws the same in every epoch.
    """
    name = "sample_from_datasets"
    named: dict[Any, Any] = dict(datasets if isinstance(datasets, Mapping) else enumerate(_listed(name, datasets)))
    if isinstance(datasets, Mapping) and not all(isinstance(key, str) for key in _listed(name, named)):
        raise TypeError(f"{name}: the datasets' names must be strings, but are {list(named)}.")
    if weights is None:
        weights = [1] * len(named)
    if not isinstance(weights, Mapping) and len(weights) == len(named):
        weights = {key: weights[i] for i, key in enumerate(named)}
    if not isinstance(weights, Mapping) or weights.keys() != named.keys():
        raise ValueError(f"{name}: there must be one weight for each of the datasets {list(named)}, not {weights}.")
    chances = {key: float(weights[key]) for key in sorted(named)}  # Sorted, so that a dict's order decides nothing.
    if not (all(chance >= 0 for chance in chances.values()) and 0 < sum(chances.values()) < math.inf):
        raise ValueError(f"{name}: weights must be finite, not negative and not all 0, but are {chances}.")
    chances = {key: chance for key, chance in chances.items() if chance}
    step = Sample(
        {key: node_of(name, named[key]) for key in chances},
        chances,
        None if seed is None else integer(name, "seed", seed),
        bool(stop_on_empty_dataset),
        bool(rerandomize_each_iteration),
    )
    return combined(step, [named[key] for key in chances])


def _listed(step: str, datasets: Any) -> list[Any]:
    if isinstance(datasets, Dataset):
        raise TypeError(f"{step}: expected a list of datasets, not one dataset.")
    if not (listed := list(datasets)):
        raise ValueError(f"{step}: give at least one dataset.")
    return listed
