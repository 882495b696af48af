"""The container: a zip file of one JSON document and the plain arrays that it refers to by number."""

from __future__ import annotations

import json
import math
import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.lib import format as npy

from sommerpy.base.arrays import Array
from sommerpy.base.memory import require_memory, size_text

FORMAT = 5
SIGNATURE = "sommerpy fit"
DOCUMENT = "fit.json"
PLAIN_KINDS = "biufmM"  # numbers and times: nothing that holds an object
JSON_GROWTH = 12  # parsed text takes about this many times its size


class Refusal(ValueError):
    """The reason is known, and the message gives it."""


def write(path: Path, content: dict[str, Any], arrays: Sequence[Array]) -> None:
    """Write beside the target and then rename, so that it is always either the old file or the whole new one."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    partial = path.with_name(f".sommerpy-{uuid4().hex}.part")
    try:
        with partial.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, partial)
            _pack(file, {"signature": SIGNATURE, "format": FORMAT} | content, arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _pack(file: Any, document: dict[str, Any], arrays: Sequence[Array]) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(DOCUMENT, json.dumps(document, allow_nan=False, separators=(",", ":")))
        for number, array in enumerate(arrays):
            # Deflating floats is slow, and gains almost nothing.
            archive.compression = zipfile.ZIP_STORED if array.dtype.kind == "f" else zipfile.ZIP_DEFLATED
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, version=(1, 0), allow_pickle=False)


def read(path: Path, max_bytes: float) -> tuple[dict[str, Any], list[Array]]:
    """The document and the arrays. Sizes are checked before anything is inflated, and checksums as it is."""
    with path.open("rb") as file, suspecting(path):
        foreign = Refusal(f"{str(path)!r} is not a fit saved by sommerpy. Only fit.save() writes such files.")
        if file.read(4) != b"PK\x03\x04":
            raise foreign
        with zipfile.ZipFile(file) as archive:
            if DOCUMENT not in archive.namelist():
                raise foreign
            _require_room(archive, path, max_bytes)
            with archive.open(DOCUMENT) as member:
                document = json.loads(member.read(archive.getinfo(DOCUMENT).file_size))
            if not isinstance(document, dict) or document.get("signature") != SIGNATURE:
                raise foreign
            if document["format"] > FORMAT:
                raise Refusal(
                    f"{str(path)!r} is of format {document['format']}, and this sommerpy reads up to format {FORMAT}. "
                    "Upgrade sommerpy."
                )
            return document, [_array(archive, f"{number}.npy") for number in range(len(archive.namelist()) - 1)]


@contextmanager
def suspecting(path: Path) -> Iterator[None]:
    """Blame the file for whatever goes wrong in reading it."""
    try:
        yield
    except (Refusal, MemoryError):
        raise
    except Exception as error:  # a constructor that is given the wrong parts may raise anything
        cause = f"{type(error).__name__}: {error!s:.300}"
        raise Refusal(
            f"{str(path)!r} is damaged or incomplete ({cause}). Copy it again, or save the fit anew."
        ) from error


def _require_room(archive: zipfile.ZipFile, path: Path, max_bytes: float) -> None:
    members = archive.infolist()
    # Other methods inflate a whole block at once, whatever size the member declares.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError("it uses an unknown compression")
    size = sum(member.file_size for member in members)
    if size > max_bytes:
        raise Refusal(
            f"{str(path)!r} inflates to {size_text(size)}, and the limit is {size_text(max_bytes)}. If you trust it, "
            "raise max_bytes."
        )
    try:
        size += JSON_GROWTH * archive.getinfo(DOCUMENT).file_size
        require_memory(size, f"Loading {str(path)!r}", "Load it on a larger machine.")
    except ValueError as error:
        raise Refusal(*error.args) from None


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        version = npy.read_magic(member)
        shape, _, dtype = npy.read_array_header_1_0(member)
        size = member.tell() + math.prod(shape) * dtype.itemsize
        if version != (1, 0) or dtype.kind not in PLAIN_KINDS or size != archive.getinfo(name).file_size:
            raise ValueError(f"{name} is not a plain array of the size that it declares")
        member.seek(0)
        return np.asarray(npy.read_array(member, allow_pickle=False))
