"""How a pipeline is run: which steps go to which processes. A plan never changes the stream or its checkpoints."""

import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch_poc.core import tree
from torch_poc.core.checkpoint import Position
from torch_poc.core.context import Context, Run
from torch_poc.core.cursor import Ahead, Cursor, State
from torch_poc.core.node import Node
from torch_poc.core.selection import ALL, Selection
from torch_poc.iterator import policy
from torch_poc.iterator.dealing import dealt_first, is_pending
from torch_poc.iterator.even import Even
from torch_poc.iterator.mixture import description, mixture
from torch_poc.ops.distribute import spare
from torch_poc.ops.elementwise import Elementwise
from torch_poc.ops.filter import Filter
from torch_poc.ops.lanes import ByFile
from torch_poc.ops.mixture_log import MixtureLog
from torch_poc.ops.poc import Poc
from torch_poc.ops.pooled import LoadBlocks, Loaded, Pooled
from torch_poc.ops.sequence import FromSequence
from torch_poc.ops.tensors import FromTensorSlices
from torch_poc.ops.to import To
from torch_poc.runtime.pool import ProcessPool
from torch_poc.runtime.staging import Shelf


@dataclass(frozen=True)
class Workers:
    """The processes that a loader lends to a pipeline's stateless steps."""

    count: int
    depth: int = 2
    timeout: float = 0
    context: Any = None
    setup: Callable[[int], None] | None = None
    on_devices: bool = False
    persistent: bool = False


class Plan:
    def __init__(self, node: Node, owner: object, workers: Workers | None = None) -> None:
        self.owner, self.workers = owner, workers
        self._lent: list[Pooled] = []
        """The steps that share the loader's pool."""
        self._kept: ProcessPool | None = None
        self.source, self.distribute, self.mixture = node, policy.distribution(node), mixture(node)
        self.flags = policy.needs_flags(node)
        """Whether the ranks exchange a flag for each step."""
        if self.mixture is not None:
            node = policy.swapped(node, self.mixture, MixtureLog)
        if self.flags and isinstance(self.distribute, ByFile):
            node = policy.redistributed(node, _evened=True)
        if (step := policy.distribution(node)) is not None:
            node = policy.swapped(node, step, dealt_first)
        self.node = self._loaded(node)

    def run(self, start: Position, pools: dict[Node, ProcessPool]) -> Run:
        witnesses = {place: (seen, checksum) for place, (seen, checksum) in start.witnesses.items()}
        run = Run(start.seed, start.epoch, self.owner, start.share[1] > 1, witnesses, pools, ignored=start.ignored)
        run.mixtures.update(start.mixtures)
        return run

    def open(self, run: Run, start: Position) -> Cursor:
        """The cursor that the consumer reads."""
        share = Selection(*start.share) if start.share[1] > 1 else ALL
        if (step := self.distribute) is None or not self.flags:
            return self._open(run, start.state, share)

        def padding(rank: int, state: State) -> Cursor:
            donor = Plan(policy.redistributed(self.source, rank=rank, _padding=True), self.owner)
            return donor._open(spare(run), state)

        state, count = (start.state.state, start.state.count) if isinstance(start.state, Ahead) else (start.state, 0)
        where = self.source.fingerprint, start.epoch, start.received
        fresh = start.state is None and not start.mixtures
        cursor = Even(step, partial(self._open, run, share=share), padding, state, where, fresh)
        cursor.skip(count)
        return cursor

    def _open(self, run: Run, state: State, share: Selection = ALL) -> Cursor:
        return Context(run, self.distribute.key if self.distribute else ()).open(self.node, state, share)

    def described(self, position: Position) -> Position:
        """With what another rank, or a changed pipeline, must know to go on from there."""
        if (step := self.distribute) is not None:
            position = position._replace(part=(step.rank, step.world_size, getattr(step, "lane_count", 0)))
        return position._replace(mixture=description(self.source, self.mixture) if self.mixture else None)

    def _loaded(self, node: Node) -> Node:
        """`node`, for a reader that looks at its elements."""
        node, deferred = self._deferred(node)
        if not deferred:
            return node
        assert self.workers is not None
        pooled = Pooled(node, self.workers.count, "processes", self.workers.depth, self.workers.timeout)
        self._lent.append(pooled)
        return pooled

    def _deferred(self, node: Node) -> tuple[Node, bool]:
        """`node` with its functions left for workers to call, as far up as elements are only moved; and if any is."""
        if self.workers is not None and self._portable(node):
            if _holds_python_values(node):
                return Loaded(node), False
            if isinstance(node, Loaded):  # The workers load it instead.
                return self._deferred(node.input)[0], True
            if isinstance(node, Elementwise):
                return replace(node, input=self._deferred(node.input)[0], _lazy=True), True
            if isinstance(node, Filter):
                judge, rest = node.split()
                return rest(self._loaded(judge)), False
            if node.moves_only:
                inputs = {input: self._deferred(input) for input in node.inputs}
                return node.with_inputs(lambda input: inputs[input][0]), any(flag for _, flag in inputs.values())
        if isinstance(node, Pooled):
            return replace(node, input=self._pooled(node.input)), False
        node = node.with_inputs(self._loaded)
        if isinstance(node, To) and isinstance(below := node.input, Pooled) and self._feeds_gpu(below, node):
            fused = replace(below, target=node.target)
            self._lent = [fused if pooled is below else pooled for pooled in self._lent]
            return fused, False
        return node, False

    def _pooled(self, node: Node) -> Node:
        """`node`, whose pending work a pool of the pipeline's own does."""
        return node.with_inputs(lambda input: self._pooled(input) if is_pending(input) else self._loaded(input))

    def _portable(self, node: Node) -> bool:
        """Whether the step and its input stay off the GPU, or workers may use one."""
        if any(isinstance(step, To) and step.target.type != "cpu" for step in node.walk()):
            return False
        assert self.workers is not None
        return self.workers.on_devices or not any(isinstance(step, Poc) and step.uses_gpu for step in node.walk())

    @staticmethod
    def _feeds_gpu(pooled: Pooled, to: To) -> bool:
        whole = to.target.type == "cuda" and not getattr(to, "keep_on_host", None)
        return whole and pooled.executor == "processes" and pooled.target is None and _may_fork()

    def start_pools(self) -> dict[Node, ProcessPool]:
        """A running pool for each step that wants processes. Where there may be none, such steps use threads."""
        steps = [step for step in self.node.walk() if isinstance(step, Pooled) and step.executor == "processes"]
        if not steps or not _may_fork():
            return {}
        nodes, shelf = list(self.node.walk()), Shelf(self.owner)
        pools: dict[Node, ProcessPool] = {}
        if self._lent and (workers := self.workers):
            pool = self._kept
            if pool is None or not pool.alive:
                pool = ProcessPool(LoadBlocks(nodes, workers.setup), self._lent[0].size, shelf, workers.context)
                self._kept = pool if workers.persistent else None
            pools = dict.fromkeys(self._lent, pool)
        for step in steps:
            if step not in pools:
                pools[step] = ProcessPool(LoadBlocks(nodes), step.size, shelf)
        return pools

    def stop_pools(self, pools: dict[Node, ProcessPool]) -> None:
        for pool in pools.values():
            if pool is not self._kept or not pool.alive:
                pool.close()

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()


def _holds_python_values(node: Node) -> bool:
    """Such a source is read here. A forked worker would copy each page whose strings and numbers it touches."""
    if isinstance(node, FromSequence):
        columns = [node.sequence]
    else:
        columns = tree.leaves(node.tensors) if isinstance(node, FromTensorSlices) else []
    return bool(columns) and all(type(c) in (list, tuple) and c and tree.nbytes(c[0]) < 1024 for c in columns)


def _may_fork() -> bool:
    return not multiprocessing.current_process().daemon
