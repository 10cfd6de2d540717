"""Text as a sentence-transformers model embeds it. A feature pins the model's revision."""

import hashlib
import threading
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError
from dist_gnn.tables.schema.definition import Feature

_lock = threading.Lock()  # a tokenizer serves one thread at a time


def _content_hash(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and "/." not in f"/{name}" and path.suffix != ".md":
            with path.open("rb") as file:
                digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


@cache
def _loaded(name: str, revision: str | None) -> tuple[Any, str]:
    """The model and its revision: a commit on the hub, or the hash of a folder's files."""
    try:
        from huggingface_hub import hf_hub_download
        from sentence_transformers import SentenceTransformer
        from transformers.utils.logging import disable_progress_bar
    except ImportError:
        raise UserError(
            f"The text model {name} needs sentence-transformers. Run: pip install 'dist-gnn[text]'"
        ) from None
    disable_progress_bar()
    options: dict[str, Any] = {"model_kwargs": {"use_safetensors": True}}  # other weights would be unpickled
    try:
        if not Path(name).is_absolute():
            revision = revision or Path(hf_hub_download(name, "config.json")).parent.name
            return SentenceTransformer(name, revision=revision, **options), revision
        model = SentenceTransformer(name, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise UserError(
            f"Cannot load the text model {name}: {cause}. It must be a "
            "folder that every machine has, or a name on Hugging Face such as "
            "sentence-transformers/all-MiniLM-L6-v2, with safetensors weights."
        ) from error
    content_hash = _content_hash(Path(name))
    if revision not in (None, content_hash):
        raise UserError(
            f"The text model in {name} has changed since the graph was made. Restore the earlier model."
        )
    return model, content_hash


def pinned(column: str, name: str, halved: bool) -> Feature:
    """A text column's feature, pinned to the model's current revision."""
    if Path(name).exists() or name.startswith((".", "/")):
        name = str(Path(name).resolve())
    elif "/" not in name:
        name = f"sentence-transformers/{name}"
    with _lock:
        model, revision = _loaded(name, None)
        width = len(model.encode("a", show_progress_bar=False))
    return Feature(column, "text", width, halved=halved, text_model=name, revision=revision)


def embedded(text: pa.Array, feature: Feature) -> np.ndarray:
    """Each text's embedding, of unit length, or zeros for null."""
    distinct = text.unique().drop_null()
    vectors = np.zeros((len(distinct) + 1, feature.width), np.float16 if feature.halved else np.float32)
    if len(distinct):
        with _lock:
            model, _ = _loaded(feature.text_model, feature.revision)
            vectors[:-1] = model.encode(
                distinct.to_pylist(), normalize_embeddings=True, show_progress_bar=False
            )
    return vectors[pc.index_in(text, distinct).fill_null(-1).to_numpy()]
