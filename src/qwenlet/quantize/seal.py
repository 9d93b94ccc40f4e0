"""Tells whether a large file is still as it was written, without reading all of it at every start.

A seal is a small JSON file with two hashes. That of a few samples is always checked. That of the whole file is
checked only when the file's size or times have changed, as they do at any write, copy or restore.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import xxhash

from qwenlet.core.writer import write_text
from qwenlet.hub.copies import seal_path

VERSION = 1
NUM_SAMPLES = 16
SAMPLE_BYTES = 4096
PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Seal:
    version: int
    stamp: str  # the file's size and times when it was last read whole
    samples: str
    whole: str


def read_seal(path: Path) -> Seal | None:
    """A file's seal, if it has one that can be read."""
    with suppress(OSError, ValueError, TypeError):
        seal = Seal(**json.loads(seal_path(path).read_bytes()))
        if seal.version == VERSION:
            return seal
    return None


def write_seal(path: Path) -> None:
    """Records that the file is right as it is now."""
    _save(path, Seal(VERSION, _stamp(path), _hash_of_samples(path), _hash_of_whole(path)))


def is_unbroken(path: Path, seal: Seal) -> bool:
    """Whether the file has the content that it was sealed with."""
    if _hash_of_samples(path) != seal.samples:
        return False
    stamp = _stamp(path)
    if stamp == seal.stamp:
        return True
    if _hash_of_whole(path) != seal.whole:
        return False
    _save(path, replace(seal, stamp=stamp))
    return True


def _save(path: Path, seal: Seal) -> None:
    with suppress(OSError):  # in a read-only home, the check is repeated
        write_text(seal_path(path), json.dumps(asdict(seal)))


def _stamp(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _hash_of_samples(path: Path) -> str:
    """The samples are evenly spaced, from the first bytes to the last."""
    last_start = max(path.stat().st_size - SAMPLE_BYTES, 0)
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        for index in range(NUM_SAMPLES):
            file.seek(last_start * index // (NUM_SAMPLES - 1))
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


def _hash_of_whole(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while piece := file.read(PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()
