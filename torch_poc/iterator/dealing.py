"""Moves work from before `distribute(by="element")` to after it, so that a rank computes only what it keeps.

Functions hand on blocks that are yet to be computed, as they do for a loader's workers. The pools, threads and
copies that would have loaded those blocks follow the dealing instead. The stream and its checkpoints stay.
"""

from dataclasses import replace

from torch_poc.core.node import AUTOTUNE, Node
from torch_poc.ops.distribute import ByElement, Distribute
from torch_poc.ops.elementwise import Elementwise
from torch_poc.ops.poc import Poc
from torch_poc.ops.pooled import Loaded, Pooled
from torch_poc.ops.prefetch import Prefetch
from torch_poc.ops.to import To


def dealt_first(step: Distribute) -> Node:
    moved: list[Pooled | Prefetch | To] = []
    if isinstance(step, ByElement) and step.world_size > 1:
        step = replace(step, input=_lifted(step.input, moved, plain=True))
    node: Node = step
    if pools := [pool for pool in moved if isinstance(pool, Pooled)]:
        sizes = [pool.workers for pool in pools]
        node = replace(pools[0], input=node, workers=AUTOTUNE if AUTOTUNE in sizes else max(sizes))
    elif is_pending(step):
        node = Loaded(node)
    for copy in reversed([copy for copy in moved if isinstance(copy, To)]):
        node = replace(copy, input=node)
    return next((replace(thread, input=node) for thread in moved if isinstance(thread, Prefetch)), node)


def is_pending(node: Node) -> bool:
    """Whether its blocks are yet to be computed."""
    if isinstance(node, Elementwise):
        return node._lazy
    masks = isinstance(node, Distribute) and node.mask_key is not None
    return masks or (node.moves_only and any(map(is_pending, node.inputs)))


def _lifted(node: Node, moved: list[Pooled | Prefetch | To], plain: bool) -> Node:
    """`plain` says that its elements reach the dealing as they are, and no others do."""
    if (node.device is not None and not plain) or (isinstance(node, Poc) and node.uses_gpu):
        return node
    if isinstance(node, Pooled) and any(isinstance(p, Pooled) and p.executor != node.executor for p in moved):
        return node
    if isinstance(node, Pooled | Prefetch | To):
        # A count of elements means something else once they are batched.
        moved.append(Prefetch(node.input) if isinstance(node, Prefetch) and not plain else node)
        return _lifted(node.input, moved, plain)
    if isinstance(node, Elementwise):
        return replace(node, input=_lifted(node.input, moved, False), _lazy=True, _alone=not node._lazy)
    if node.moves_only:
        plain = plain and node.keeps_elements and len(node.inputs) == 1
        return node.with_inputs(lambda input: _lifted(input, moved, plain))
    return node
