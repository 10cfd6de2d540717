"""Checkpoints: one safetensors file each, named by its place in the run and its checksum."""

import logging
import zlib
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.run.folder import CHECKPOINTS, RunFiles
from dist_gnn.training.recording.progress import Progress

log = logging.getLogger("dist_gnn")

_KEPT = 3
_GROUPS = ("model", "best", "start", "average", "optimizer", "row_optimizer")
_REFIT = "refit/"


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    tensors: dict[str, dict[str, Tensor]]  # by `_GROUPS`
    refit: "Checkpoint | None" = None  # the state of `train.refit`'s second training, once it has begun

    def flat(self) -> dict[str, Tensor]:
        """All content as named tensors, as safetensors stores them. The progress is stored as JSON bytes."""
        flat = {f"{group}/{name}": t for group, named in self.tensors.items() for name, t in named.items()}
        progress_json = bytearray(self.progress.model_dump_json().encode())
        flat["progress"] = torch.frombuffer(progress_json, dtype=torch.uint8)
        if self.refit:
            flat |= {_REFIT + key: tensor for key, tensor in self.refit.flat().items()}
        return flat

    @classmethod
    def from_flat(cls, flat: dict[str, Tensor]) -> "Checkpoint":
        progress = Progress.model_validate_json(flat.pop("progress").numpy().tobytes())
        refit = {key.removeprefix(_REFIT): flat.pop(key) for key in list(flat) if key.startswith(_REFIT)}
        tensors: dict[str, dict[str, Tensor]] = {group: {} for group in _GROUPS}
        for key, tensor in flat.items():
            group, _, inner = key.partition("/")
            tensors[group][inner] = tensor
        return cls(progress, tensors, cls.from_flat(refit) if refit else None)


def encoded(checkpoint: Checkpoint) -> tuple[str, bytes]:
    """The checkpoint's file name within the run, and its bytes."""
    data = safetensors.torch.save(checkpoint.flat())
    refit = checkpoint.refit.progress if checkpoint.refit else Progress()
    epoch, step = checkpoint.progress.epoch + len(refit.epochs), checkpoint.progress.step + refit.step
    name = f"epoch-{epoch:07d}-step-{step:09d}-{zlib.crc32(data):08x}"
    return f"{CHECKPOINTS}/{name}.safetensors", data


def superseded(files: RunFiles, newest: str) -> list[str]:
    """The checkpoints to delete once `newest` is written.

    A checkpoint that sorts after `newest` must be damaged, or the run would have resumed from it.
    """
    kept = [name for name in files.checkpoints if name < newest][: _KEPT - 1]
    return [name for name in files.checkpoints if name not in kept]


def latest_checkpoint(files: RunFiles) -> Checkpoint | None:
    """The newest undamaged checkpoint, or None if there are no checkpoint files."""
    names = [name for name in files.checkpoints if files.file(name).exists()]
    for name in names:
        data = files.read(name)
        if f"-{zlib.crc32(data):08x}" not in name:
            log.warning("The checkpoint %s is damaged, so an earlier one is used.", files.file(name))
            continue
        return Checkpoint.from_flat(safetensors.torch.load(data))
    if names:
        raise UserError(
            f"Every checkpoint in {files.run} is damaged. Restore one, or start again with --overwrite."
        )
    return None
