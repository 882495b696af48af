"""From the parts of a fit to a file."""

from __future__ import annotations

from pathlib import Path

from sommerpy.design.scope import naming
from sommerpy.relationship.base import Relationship
from sommerpy.results.saving import archive
from sommerpy.results.saving.contents import Contents, record_of
from sommerpy.results.saving.reading import restore
from sommerpy.results.saving.values import Writer


def write(contents: Contents, path: Path) -> None:
    callbacks = {
        name: value
        for name, value in contents.design.context.items()
        if callable(value) and not isinstance(value, Relationship)
    }
    writer = Writer()
    with naming("This fit cannot be saved"):
        record = record_of(contents, callbacks)
        encoded = {name: writer.encode(value) for name, value in record.items()}
        restore(record, callbacks)  # better refused now than when the fit is gone
    archive.write(path, {"known": writer.matrices, "fit": encoded}, writer.arrays)
