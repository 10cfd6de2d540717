"""Text as hashed words and character trigrams. Stored runs depend on the hash, so it must stay."""

import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

_SPACE = 32
_PRIME = np.uint64(0x100000001B3)  # FNV-1a's
_WORD_SEED = np.uint64(0xCBF29CE484222325)
_TRIGRAM_SEED = np.uint64(0x84222325CBF29CE4)


@njit(inline="always")
def _count(letters: np.ndarray, value: np.uint64, out: np.ndarray) -> None:
    """Adds 1 to the place in `out` that the letters hash to, starting from the seed `value`."""
    for letter in letters:
        value = (value ^ np.uint64(letter)) * _PRIME
    value = (value ^ (value >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    out[(value >> np.uint64(32)) % np.uint64(len(out))] += 1


@njit(cache=True, nogil=True)
def _count_all(letters: np.ndarray, ends: np.ndarray, out: np.ndarray) -> None:
    """Counts each row's words and trigrams. A word's first and last trigram include the spaces around it."""
    start = 0
    for row, end in enumerate(ends):
        space = start
        for place in range(start + 1, end):
            if letters[place] != _SPACE:
                _count(letters[place - 1 : place + 2], _TRIGRAM_SEED, out[row])
                continue
            if place > space + 1:
                _count(letters[space + 1 : place], _WORD_SEED, out[row])
            space = place
        start = end


def _counts(text: pa.Array, width: int) -> np.ndarray:
    words = pc.replace_substring_regex(text.fill_null(""), r"[^\pL\pN\pM]+", " ").to_pylist()
    rows = [f" {unicodedata.normalize('NFKC', row).casefold()} " for row in words]
    letters = np.frombuffer("".join(rows).encode("utf-32-le"), np.uint32)
    counts = np.zeros((len(rows), width), np.float32)
    _count_all(letters, np.cumsum([len(row) for row in rows], dtype=np.int64), counts)
    return counts


def hashed(text: pa.Array, width: int) -> np.ndarray:
    """Each text as a vector of unit length, or zeros for null. Letter case and punctuation are ignored."""
    counts = _counts(text, width)
    return counts / np.maximum(np.linalg.norm(counts, axis=1, keepdims=True), 1)


def hashed_bytes(text: pa.Array, width: int) -> np.ndarray:
    """Each text's counts of hashed words and trigrams, as bytes.

    A row with a count above 255 is scaled down.
    """
    counts = _counts(text, width)
    return (counts * (255 / counts.max(1, keepdims=True, initial=255))).round().astype(np.uint8)
