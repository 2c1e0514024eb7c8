"""What every group of Dataset's methods builds on, and the questions that a dataset answers."""

import pickle
from typing import TYPE_CHECKING, Any

from torch_poc.core import functions
from torch_poc.core.errors import integer
from torch_poc.core.node import INFINITE, Node
from torch_poc.iterator import policy, trainers
from torch_poc.ops.slice import Shard
from torch_poc.runtime.epochs import Epochs

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset


class Base:
    def __init__(self, node: Node, seeded_by: Epochs | None = None) -> None:
        self.node = node
        self.epochs = Epochs(seeded_by)
        # Datasets that share an unseeded step share its seed: `take` and `skip` of one shuffle must agree.
        self._seeds = seeded_by or (self.epochs if node.draws_seed else None)
        self._given_epoch = 0
        self._sharded_here = False
        """Whether a worker's own code has sharded it, so that it must not be split among the workers again."""

    def _then(self, node: Node, seeded_by: Epochs | None = None) -> "Dataset[Any]":
        """The dataset for `node`, which is this one's node with steps added."""
        derived = type(self)(node, seeded_by or self._seeds)
        if self.epochs.in_worker():  # A wrapper's `iter(self.ds.map(fn))` is split, and counts, as `iter(self.ds)`.
            derived.epochs, derived._sharded_here = self.epochs, self._sharded_here or isinstance(node, Shard)
        elif self._given_epoch:
            derived._given_epoch = self._given_epoch
            derived.epochs.set(self._given_epoch)
        return derived  # type: ignore[return-value]

    def cardinality(self) -> int:
        """The number of elements, `tp.INFINITE` or `tp.UNKNOWN`. It reads nothing, and is never wrong."""
        return self.node.cardinality()

    @property
    def element_spec(self) -> Any:
        """A `tp.Spec` for each leaf of an element; None after a function that declares no `output_spec`."""
        return self.node.spec()

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass's, and the first of each dataset that is made from this one afterwards.

        Passes count on from there, so most loops need not call this.
        """
        if policy.is_split(self.node):  # The last word that the parent has before Accelerate spawns workers.
            trainers.refuse_second_split()
        self._given_epoch = integer("set_epoch", "epoch", epoch, 0)
        self.epochs.set(self._given_epoch)

    def __len__(self) -> int:
        if (count := self.cardinality()) < 0:
            why = "endless" if count == INFINITE else "of a length that only reading it can tell"
            raise TypeError(f"this dataset has no len(): it is {why}. See cardinality().")
        return count

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<tp.Dataset {self.node!r}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "node": functions.dumps(self.node)}  # So that lambdas reach spawned workers.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, node=pickle.loads(state["node"]))
