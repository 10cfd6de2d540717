"""A step on the large graph whose pages have been dropped from memory. `RELEASE` may name another checkout.

An epoch here is one step, so nothing is read ahead of it, and its time includes all waiting for the disk.
"""

import ctypes
import json
import mmap
import os
import statistics
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from workload import SETTINGS, WORK, heading, large_graph, measured, row, running, stored

import dist_gnn
from dist_gnn.events import listening

EPOCHS = 13
COLD = (2, 3, 4)
WARM = range(6, EPOCHS + 1)


def scratch_maps():
    """The addresses of this process's maps of the scratch folder, and their files."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *_, path = line.split()
        if path.startswith(os.environ["DIST_GNN_SCRATCH"]):
            start, stop = (int(each, 16) for each in span.split("-"))
            yield ctypes.c_void_p(start), ctypes.c_size_t(stop - start), path


def drop_pages():
    for start, size, _ in scratch_maps():
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
    for *_, path in scratch_maps():
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fill_pages():
    for start, size, path in scratch_maps():
        with open(path, "rb", buffering=0) as file:
            while file.read(1 << 24):
                pass
        np.ctypeslib.as_array((ctypes.c_uint8 * size.value).from_address(start.value))[:: mmap.PAGESIZE].max()


def steps(config):
    """Runs in the checkout under test. Prints each epoch's seconds, and the bytes that it read from disk."""
    before, read = [0], []

    def after_epoch(entry):
        if entry["epoch"] + 1 in COLD:
            drop_pages()
        if entry["epoch"] == COLD[-1]:
            fill_pages()
        before[0] = psutil.Process().io_counters().read_bytes

    def after_step(event):
        if event.activity.startswith("epoch"):
            read.append(psutil.Process().io_counters().read_bytes - before[0])

    with listening(after_step):
        epochs = dist_gnn.train(config, overwrite=True, on_epoch=after_epoch)["epochs"]
    print(json.dumps([(entry["train_seconds"], size) for entry, size in zip(epochs, read, strict=True)]))


def needed_bytes(config):
    """The pages that hold a batch's features. The pages of its edges come on top."""
    import torch

    from dist_gnn.config import build_config
    from dist_gnn.files.scratch import Scratch
    from dist_gnn.loader.worker import Worker
    from dist_gnn.training.planning.plan import make_plan
    from dist_gnn.training.setup import set_up

    with set_up(make_plan(build_config(config), True), Worker(Scratch(), torch.device("cpu"))) as parts:
        block = next(parts.feed.epoch(1)[1]).batch.blocks[0]
    size = parts.hosted.local.row_bytes(parts.feed.training.table)
    starts = size * torch.cat([block.indices, block.own_rows]).long()
    return mmap.PAGESIZE * len((torch.cat([starts, starts + size - 1]) // mmap.PAGESIZE).unique())


def main():
    release = os.environ.get("RELEASE")
    graph = stored(large_graph(), checkout=release)
    random = np.random.default_rng(0)
    labels = {"id": random.choice(10_000_000, 1044, replace=False), "label": random.integers(47, size=1044)}
    pd.DataFrame(labels | {"split": ["train"] * 1024 + ["val", "test"] * 10}).to_parquet(
        WORK / "step.parquet"
    )
    config = SETTINGS | {"graph": str(graph), "labels": str(WORK / "step.parquet"), "train.epochs": EPOCHS}
    contenders = {"today": (None, {}), "today, 8 bits": (None, {"model.feature_bits": 8})}
    contenders |= {"release": (release, {})} if release else {}
    heading("", "cold, s", "MB read", "MB of pages with its features", "warm, s")
    for number, (name, (checkout, settings)) in enumerate(contenders.items()):
        own = config | settings | {"output": str(WORK / f"cold-{number}")}
        words = sys.executable, Path(__file__).absolute(), json.dumps(own)
        found = dict(enumerate(json.loads(measured(*words, **running(checkout))[2]), 1))
        seconds, read = np.median([found[epoch] for epoch in COLD], axis=0)
        warm = statistics.median(found[epoch][0] for epoch in WARM)
        needed = "" if checkout else f"{needed_bytes(own) / 1e6:,.0f}"
        row(name, f"{seconds:.2f}", f"{read / 1e6:,.0f}", needed, f"{warm:.2f}")


if __name__ == "__main__":
    steps(json.loads(sys.argv[1])) if sys.argv[1:] else main()
