"""Dataset's methods that share a stream among ranks, and the gathering of their checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from torch_poc.core import checkpoint
from torch_poc.core.errors import integer
from torch_poc.dataset.base import Base
from torch_poc.ops.distribute import ByElement, Distribute, Replicate, Uneven, log
from torch_poc.ops.lanes import ByFile, shared
from torch_poc.runtime.epochs import Epochs
from torch_poc.runtime.ranks import Channel, channel_of, launched

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset


class Ranks(Base):
    def distribute(
        self,
        uneven: Uneven,
        by: Literal["element", "file"] = "element",
        lanes: int | None = None,
        group: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        mask_key: str | None = None,
    ) -> "Dataset[Any]":
        """This rank's part of the stream. Every rank of the group must make this call.

        The ranks agree here on the seed of unseeded steps, and are told if their pipelines or files differ.
        Outside a distributed run, this is rank 0 of 1.

        Args:
            uneven: What happens when some ranks have more than others. "drop" leaves the surplus out and logs it;
                "pad" repeats samples on the other ranks; both give equal steps. "allow" does neither.
            by: "element" deals the stream out in turn: every rank walks all of it, and any world size resumes it.
                "file" runs the steps so far once for each lane, on that lane's share of the files.
            lanes: For "file"; the world size at the first start by default. A world size that divides it resumes.
            group: The data-parallel process group or device mesh dimension; all ranks by default.
            rank: With `world_size`, in place of a group. Nothing is then exchanged.
            mask_key: With "pad": each element, a dict, gets a field of this name that is False for padding.

        Example:
            >>> [list(tp.range(5).distribute("pad", rank=rank, world_size=2)) for rank in (0, 1)]
            [[0, 2, 4], [1, 3, 0]]
        """
        _check_options(uneven, by, lanes, mask_key)
        if any(isinstance(step, Distribute) for step in self.node.walk()):
            raise ValueError("distribute: this is one rank's part already. Combine datasets first, and call it once.")
        channel = process = None
        if rank is None and world_size is None:
            channel, process = channel_of("distribute", group), launched()
            rank, world_size = (channel.rank, channel.size) if channel else process
        elif rank is None or world_size is None or group is not None:
            raise ValueError("distribute: give a group, or both rank and world_size.")
        if (rank := integer("distribute", "rank", rank, 0)) >= (
            size := integer("distribute", "world_size", world_size)
        ):
            raise ValueError(f"distribute: rank must be below world_size, {size}, not {rank}.")
        common: Any = uneven, by, mask_key, rank, size, channel and channel.name, process
        step: Distribute = ByElement(self.node, *common)
        if by == "file":
            step = _by_file(ByFile(shared(self.node)[0], *common), lanes)
        step.guard(self.node)
        step.spec()  # Refuses a mask that the elements cannot hold.
        if channel is None:
            return self._then(step)
        agreed = Epochs()
        agreed.set(seed=_agree(channel, step, self.epochs.seed()))
        return self._then(step, agreed)

    def replicate(self) -> "Dataset[Any]":
        """Say that every rank reads the whole stream, or that a framework splits it. It changes nothing else."""
        return self._then(Replicate(self.node))


def _check_options(uneven: Any, by: Any, lanes: Any, mask_key: Any) -> None:
    if uneven not in get_args(Uneven):
        raise ValueError(f'distribute: uneven must be "drop", "pad" or "allow", not {uneven!r}.')
    if by not in ("element", "file"):
        raise ValueError(f'distribute: by must be "element" or "file", not {by!r}.')
    if lanes is not None and by != "file":
        raise ValueError('distribute: lanes is for by="file"; by="element" resumes on any world size without it.')
    if mask_key is not None and (uneven != "pad" or not isinstance(mask_key, str)):
        raise ValueError('distribute: mask_key is a string, and marks the padding of uneven="pad".')


def _by_file(step: ByFile, lanes: int | None) -> ByFile:
    lanes = None if lanes is None else integer("distribute", "lanes", lanes, 1)
    if lanes and lanes % step.world_size:
        raise ValueError(f"distribute: lanes must be a multiple of the world size, {step.world_size}, not {lanes}.")
    step = replace(step, lanes=lanes, _lanes=[lanes or step.world_size])
    for share in step.whole_readers():
        if share.files is None and share.input.inputs:
            message = "distribute: %s means the whole stream, so every lane reads all files. Apply it to the list."
            log.warning(message, share.input.label())
    return step


def _agree(channel: Channel, step: Distribute, seed: int) -> int:
    """The seed of all ranks, if they have built the same pipeline."""
    lanes = getattr(step, "lanes", None)
    everyone = channel.gather([step.fingerprint, lanes, seed], "distribute")
    if odd := [rank for rank, theirs in enumerate(everyone) if theirs[:2] != everyone[0][:2]]:
        *stages, (name, last) = step.stages
        steps = channel.gather([*stages, (name, {**last, "lanes": lanes})], "distribute")
        found = checkpoint.difference(steps[0], steps[odd[0]], "rank 0 has", f"rank {odd[0]} has")
        raise ValueError(
            f"distribute: the ranks have built different pipelines, or see different files: {found}. Each must "
            "describe the same global stream."
        )
    return channel.common_seed(step.fingerprint, everyone[0][2])


def gather_state(source: Any, group: Any = None) -> dict[str, Any]:
    """One checkpoint that holds every rank's position, on every rank. All ranks of the group must make this call.

    Use it wherever only one rank's copy is kept, as `torch.distributed.checkpoint` and saving on rank 0 do.

    Args:
        source: An iterator or any `tp.DataLoader`, or its `state_dict()`. A list of several ranks'
            states is merged in this process, with nothing exchanged.
        group: As for `distribute`.
    """
    if isinstance(source, list | tuple):
        return _merged([_state_of(each) for each in source])
    state = _merged([_state_of(source)])
    if (channel := channel_of("gather_state", group)) is None:
        if launched()[1] > 1:
            raise RuntimeError("gather_state: there are several ranks, but no process group. Call init_process_group.")
        return state
    return _merged(channel.gather(state, "gather_state"))


def _state_of(source: Any) -> Any:
    if not (isinstance(source, Mapping) or hasattr(source, "state_dict")):
        raise TypeError(
            f"gather_state: a {type(source).__name__} has no position. Give the iterator that iter(dataset) returned, "
            "a tp.DataLoader, or the state_dict() of one."
        )
    return source if isinstance(source, Mapping) else source.state_dict()


def _merged(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A loader over a torch dataset keeps a line of its fingerprint, and an entry of a tuple, for each rank."""
    if states and all(isinstance(state.get("state"), tuple) for state in states):
        entries = tuple(entry for state in states for entry in state["state"])
        return {**states[0], "fingerprint": "\n".join(state["fingerprint"] for state in states), "state": entries}
    return checkpoint.merge(states)
