"""The checkpoint envelope: a format version, the pipeline's fingerprint, and compressed JSON."""

import json
import zlib
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from torch_poc.core.cursor import Ahead, State
from torch_poc.core.errors import CheckpointError
from torch_poc.core.node import Node

VERSION = 1


class Position(NamedTuple):
    """All that a pass needs to go on."""

    seed: int
    epoch: int
    state: State = None
    witnesses: Mapping[str, tuple[int, int]] = {}
    share: tuple[int, int] = (0, 1)
    """The worker, and the number of workers, of the torch DataLoader that this pass runs in."""
    ignored: int = 0


def save(node: Node, position: Position) -> dict[str, Any]:
    text = json.dumps({"steps": node.stages, **position._asdict()}, default=_encode, separators=(",", ":"))
    return {"version": VERSION, "fingerprint": node.fingerprint, "state": zlib.compress(text.encode(), 1)}


def load(node: Node, checkpoint: Mapping[str, Any]) -> Position:
    if not isinstance(checkpoint, Mapping) or not {"version", "fingerprint", "state"} <= checkpoint.keys():
        raise CheckpointError("this is not a torch_poc checkpoint: expected the dict that state_dict() returned.")
    if checkpoint["version"] != VERSION:
        raise CheckpointError(
            f"the checkpoint has format {checkpoint['version']}, and this torch_poc reads format {VERSION}. "
            "Upgrade torch_poc."
        )
    try:
        saved = json.loads(zlib.decompress(checkpoint["state"]), object_hook=_decode)
        steps = saved.pop("steps")
        position = Position(**saved)
    except (zlib.error, ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"the checkpoint is damaged: {error}") from error
    if checkpoint["fingerprint"] != node.fingerprint:
        raise CheckpointError(
            f"{_difference(steps, node.stages)}. Rebuild the pipeline as it was to resume, or start a new "
            "iterator without the checkpoint."
        )
    return position


def fingerprint(saved: Node | str) -> str:
    """Of a node in a state, which a checkpoint holds as its fingerprint."""
    return saved if isinstance(saved, str) else saved.fingerprint


def _difference(saved: list[Any], current: list[Any]) -> str:
    for stage, ((old_name, old), (name, new)) in enumerate(zip_longest(saved, current, fillvalue=("nothing", {})), 1):
        if old_name != name:
            return f"stage {stage}: the checkpoint was saved with {old_name} here, but this pipeline has {name}"
        for argument, value in new.items():
            if old.get(argument) != value:
                return (
                    f"{name} (stage {stage}): the checkpoint was saved with {argument}={old.get(argument)}, "
                    f"but this pipeline has {argument}={value}"
                )
    return "the checkpoint was saved from another pipeline"


def _encode(value: Any) -> Any:
    if isinstance(value, Ahead):
        return {"ahead": (value.state, value.count)}
    if isinstance(value, Node):
        return value.fingerprint
    raise TypeError(f"a cursor's state cannot hold {type(value).__name__}")


def _decode(value: dict[str, Any]) -> Any:
    return Ahead(*value["ahead"]) if value.keys() == {"ahead"} else value
