"""Datasets and samplers for the loader's tests, in a module that spawned workers can import."""

import os
import random
import time

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import torch_poc as tp


def draws():
    info = get_worker_info()
    who = (-1, 0) if info is None else (info.id, info.seed)
    return {"worker": who, "random": random.random(), "numpy": np.random.rand(2), "torch": torch.rand(2)}


class Items(Dataset):
    """`make(i)` for each index; the index itself by default."""

    def __init__(self, count, make=None):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return i if self.make is None else self.make(i)


def noisy(i):
    return {"i": i, "name": f"n{i}", "list": [i, i + 1], **draws()}


class Bulk(Items):
    def __getitems__(self, indices):
        return [{"i": i, "together": len(indices), **draws()} for i in indices]


class Stream(IterableDataset):
    """Worker w gives `count + 3 * w` samples, so that workers end at different times."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        return (noisy(100 * worker + i) for i in range(self.count + 3 * worker))


class Counted(IterableDataset):
    """Keeps its place itself, and rewinds when it ends."""

    def __init__(self, count, log=None):
        self.count, self.place, self.log = count, 0, log

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        while self.place < self.count + worker:
            self.place += 1
            yield (self.log or int)(100 * worker + self.place)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Log:
    """Appends each index to a file, from any process."""

    def __init__(self, path):
        self.path = path
        path.write_text("")

    def __call__(self, i):
        with open(self.path, "a") as file:
            file.write(f"{i}\n")
        return i

    def read(self):
        return sorted(map(int, self.path.read_text().split()))


def pid_of(_):
    return os.getpid()


def slow(i):
    time.sleep(30 if i else 0)
    return i


def image(i):
    return torch.full((3, 128, 128), i % 251, dtype=torch.uint8), i


def reseed(worker):
    random.seed(worker + get_worker_info().seed % 7)


def as_lists(samples):
    return {"count": len(samples), "all": torch.utils.data.default_collate(samples), "extra": torch.rand(1)}


def placed(i):
    device = tp.worker_device()
    return {"device": str(device), "value": torch.full((1000,), i, device=device) * 2, "host": torch.tensor(i)}


class Movable:
    def __init__(self, samples):
        self.values, self.calls = torch.tensor(samples), []

    def to(self, device):
        self.values = self.values.to(device)
        self.calls.append("to")
        return self

    def pin_memory(self):
        self.values = self.values.pin_memory()
        self.calls.append("pin")
        return self
