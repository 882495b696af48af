"""Known matrices, by stable tags and the parts that define them. Nothing derived is kept."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from sommerpy.base.memory import require_memory
from sommerpy.genotypes.dosages import Dosages
from sommerpy.genotypes.storage import Genotypes
from sommerpy.relationship.apy import ProvenAndYoung
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.given import GivenCovariance, GivenPrecision, SparseCovariance
from sommerpy.relationship.lazy import GenomicMatrix, KernelMatrix
from sommerpy.relationship.markers import Genomic
from sommerpy.relationship.pedigree import Pedigree
from sommerpy.relationship.single_step import SingleStep


class Kind(NamedTuple):
    """`parts` maps each name in the file to its attribute, in the order in which `make` takes them after the labels
    and the description. `shapes` gives the axes of the arrays: n is the number of labels, and equal letters agree."""

    type: type
    parts: dict[str, str]
    shapes: dict[str, str]
    make: Callable[..., Relationship] | None = None


def _markers(labels: Any, text: str, names: Any, calls: Any, ploidy: int, coding: str, alleles: Any, *rest: Any) -> Any:
    return Genomic(labels, text, Dosages(labels, names, calls, ploidy, coding, alleles), *rest)


def _lazy_markers(labels: Any, text: str, calls: Any, *rest: Any) -> GenomicMatrix:
    return GenomicMatrix(labels, text, Genotypes(calls), *rest)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


KINDS = {
    "covariance": Kind(GivenCovariance, _same("matrix"), {"matrix": "nn"}),
    "sparse_covariance": Kind(SparseCovariance, _same("matrix"), {"matrix": "nn"}),
    "precision": Kind(GivenPrecision, {"matrix": "inverse"}, {"matrix": "nn"}),
    "pedigree": Kind(
        Pedigree,
        _same("parents", "order", "variances", "groups", "group_links", "notes"),
        {"parents": "pn", "order": "n", "variances": "n", "groups": "g", "group_links": "ng"},
    ),
    "markers": Kind(
        Genomic,
        {name: f"dosages.{name}" for name in ("names", "calls", "ploidy", "coding", "alleles")}
        | _same("means", "dropped"),
        {"names": "m", "calls": "nm", "means": "m"},
        _markers,
    ),
    "single_step": Kind(
        SingleStep,
        _same("pedigree", "genotyped", "correction", "W", "log_det_ratio", "notes"),
        {"genotyped": "g", "correction": "gg", "W": "gg"},
    ),
    "apy": Kind(ProvenAndYoung, _same("core", "G_cc", "B", "m"), {"core": "c", "G_cc": "cc", "B": "nc", "m": "n"}),
    "lazy_markers": Kind(
        GenomicMatrix,
        {"calls": "genotypes"} | _same("freq", "means", "complete"),
        {"calls": "nm", "freq": "m", "means": "m"},
        _lazy_markers,
    ),
    "kernel": Kind(KernelMatrix, _same("points", "kernel", "bandwidth", "block"), {"points": "nd"}),
}


def parts(matrix: Relationship) -> tuple[str, dict[str, Any]]:
    tag = next((tag for tag, kind in KINDS.items() if type(matrix) is kind.type), None)
    if tag is None:
        raise ValueError(f"a {type(matrix).__name__} cannot be saved. Pass the matrix as covariance(M).")
    found = {
        name: attrgetter(path)(matrix) for name, path in (_same("labels", "description") | KINDS[tag].parts).items()
    }
    return tag, {name: _calls(part) if isinstance(part, Genotypes) else part for name, part in found.items()}


def _calls(genotypes: Genotypes) -> np.ndarray:
    """Genotypes on disk or on a cluster are copied in, so that the file stands alone."""
    if not isinstance(genotypes.data, np.ndarray):
        size = genotypes.read(slice(0, 1), slice(0, 1)).itemsize * float(np.prod(genotypes.shape))
        require_memory(2 * size, "Copying the genotypes into the file", "Keep the fit's varcomp and blups instead.")
    return genotypes.read(slice(None), slice(None))


def build(tag: str, found: dict[str, Any]) -> Relationship:
    kind, lengths = KINDS[tag], {"n": len(found["labels"]), "p": 2}
    for name, axes in kind.shapes.items():
        if any(lengths.setdefault(axis, size) != size for axis, size in zip(axes, found[name].shape, strict=True)):
            raise ValueError(f"the {name} of a {tag} has the wrong shape")
    return (kind.make or kind.type)(found["labels"], found["description"], *(found[name] for name in kind.parts))
