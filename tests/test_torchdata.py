import copy
import io

import pytest
import torch
from helpers import plain
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import torch_poc as tp

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def pipeline():
    """Its order comes from the root seed and the epoch, so both must be restored."""
    return tp.range(4).shuffle().interleave(lambda i: tp.range(10 * i, 11 * i + 1), 2).shuffle(4).prefetch(3)


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed_everywhere(build, epochs=2):
    """Save before each epoch's first batch, after every batch, and after each loop; resume into the epoch after."""
    loader, stream = build(), []
    states = [(0, 0, saved(loader.state_dict()))]
    for epoch in range(epochs + 2):
        stream.append([])
        for batch in loader:
            stream[-1].append(plain(batch))
            states.append((epoch, len(stream[-1]), saved(loader.state_dict())))
        states.append((epoch + 1, 0, saved(loader.state_dict())))
    assert stream[0] != stream[1]
    for epoch, position, state in states:
        if epoch < epochs or (epoch, position) == (epochs, 0):
            loader = build()
            loader.load_state_dict(copy.deepcopy(state))
            found = [plain(list(loader)) for _ in range(2)]
            yield epoch, position, found, stream


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"batch_size": 3},
        {"batch_size": 4, "num_workers": 2},
        {"batch_size": 2, "num_workers": 3, "persistent_workers": True},
    ],
    ids=str,
)
def test_stateful_dataloader_resumes_exactly(options):
    for epoch, position, found, stream in resumed_everywhere(lambda: StatefulDataLoader(pipeline(), **options)):
        assert found == [stream[epoch][position:], stream[epoch + 1]], (epoch, position)
        assert sorted(torch.cat([torch.tensor(x).reshape(-1) for x in stream[epoch]]).tolist()) == sorted(pipeline())


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_node_chains_and_resumes_exactly(prefetch):
    def build():
        node = nodes.Batcher(nodes.Mapper(pipeline().as_node(), lambda x: -x), 3, drop_last=False)
        return nodes.Loader(nodes.Prefetcher(node, 2) if prefetch else node)

    for epoch, position, found, stream in resumed_everywhere(build):
        if position == len(stream[epoch]):  # nodes.Loader goes straight on to the next epoch.
            epoch, position = epoch + 1, 0
        assert found == [stream[epoch][position:], stream[epoch + 1]], (epoch, position)
        assert sorted(-x for batch in stream[epoch] for x in batch) == sorted(pipeline())
