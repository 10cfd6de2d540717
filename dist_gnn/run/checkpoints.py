"""Checkpoints: one safetensors file each, named by its place in the run and its checksum."""

import logging
import re
import zlib
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.run.progress import Progress

log = logging.getLogger("dist_gnn")

_KEPT = 3
_GROUPS = ("model", "best", "start", "optimizer", "row_optimizer")
_NAME = re.compile(r"epoch-\d+-step-\d+-([0-9a-f]{8})\.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    tensors: dict[str, dict[str, Tensor]]  # by `_GROUPS`


def checkpoint_names(folder: Location) -> list[str]:
    """Newest first."""
    return sorted(filter(_NAME.fullmatch, folder.files(recursive=False)), reverse=True)


def save_checkpoint(folder: Location, checkpoint: Checkpoint) -> None:
    flat = {f"{group}/{name}": t for group, named in checkpoint.tensors.items() for name, t in named.items()}
    flat["progress"] = torch.frombuffer(
        bytearray(checkpoint.progress.model_dump_json().encode()), dtype=torch.uint8
    )
    data = safetensors.torch.save(flat)
    name = f"epoch-{checkpoint.progress.epoch:07d}-step-{checkpoint.progress.step:09d}-{zlib.crc32(data):08x}"
    (folder / f"{name}.safetensors").write(data)
    # Anything that sorts later is damaged, or the run would have resumed from it.
    kept = [other for other in checkpoint_names(folder) if other <= f"{name}.safetensors"][:_KEPT]
    folder.remove_files(set(checkpoint_names(folder)) - set(kept))


def latest_checkpoint(folder: Location) -> Checkpoint | None:
    """The newest that is whole."""
    names = checkpoint_names(folder)
    for name in names:
        data = (folder / name).read()
        if not name.endswith(f"{zlib.crc32(data):08x}.safetensors"):
            log.warning("The checkpoint %s is damaged, so an earlier one is used.", folder / name)
            continue
        flat = safetensors.torch.load(data)
        progress = Progress.model_validate_json(flat.pop("progress").numpy().tobytes())
        tensors: dict[str, dict[str, Tensor]] = {group: {} for group in _GROUPS}
        for key, tensor in flat.items():
            group, _, inner = key.partition("/")
            tensors[group][inner] = tensor
        return Checkpoint(progress, tensors)
    if names:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Restore one, or start again with --overwrite."
        )
    return None
