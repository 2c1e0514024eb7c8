"""The data of the tests of ranks."""

from pathlib import Path

import torch
import torch.distributed as dist

import torch_poc as tp


def write_ids(folder, sizes, first=0):
    folder.mkdir(exist_ok=True)
    for number, size in enumerate(sizes):
        (folder / f"{number}.txt").write_text(" ".join(map(str, range(first, first := first + size))))
    return tp.list_files(folder / "*.txt")


def read_ids(path):
    return tp.from_sequence([int(word) for word in Path(path).read_text().split()])


def tokenise(document):
    """Tokens that no other document has, and none of them 0."""
    return [10 * document + 1 + i for i in range(1 + document % 5)]


def mixed_and_packed(folder, seed=0):
    sources = {n: tp.list_files(folder / n / "*.txt").shuffle(seed=seed).interleave(read_ids, 2) for n in "ab"}
    mixed = tp.sample_from_datasets(sources, {"a": 2, "b": 1}, seed=seed).filter(lambda document: document % 7)
    return mixed.map(tokenise).pack(4).shuffle(5, seed=seed)


def ids_in(rows):
    return [token for row in rows for token in torch.flatten(row["tokens"]).tolist() if token]


class Stream(torch.utils.data.IterableDataset):
    """A torch dataset without a length, which splits itself among ranks and workers, and shuffles each part."""

    def __init__(self, length):
        self.length = length
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        part = torch.arange(self.length)[self.rank :: self.ranks]
        part = part[worker.id :: worker.num_workers] if worker else part
        return iter(part[torch.randperm(len(part))].tolist())


def everyone(value):
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
