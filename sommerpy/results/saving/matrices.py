"""Known matrices, by stable tags and the parts that define them. Nothing derived is kept."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.memory import require_memory
from sommerpy.genotypes.alleles import Alleles
from sommerpy.genotypes.genotypes import Genotypes
from sommerpy.genotypes.storage import Calls
from sommerpy.relationship.apy import ProvenAndYoung
from sommerpy.relationship.base import Relationship
from sommerpy.relationship.dominance import PedigreeDominance
from sommerpy.relationship.genomic import Genomic
from sommerpy.relationship.given import GivenCovariance, GivenPrecision, SparseCovariance
from sommerpy.relationship.lazy import KernelMatrix
from sommerpy.relationship.low_rank_step import LowRankStep
from sommerpy.relationship.pedigree import Pedigree
from sommerpy.relationship.single_step import DenseStep
from sommerpy.relationship.tuning import Blend

Parts = dict[str, Any]


class Kind(NamedTuple):
    """`parts` maps each name in the file to its attribute, in the order in which `make` takes them after the labels
    and the description. `shapes` gives the axes of the arrays: n is the number of labels, and equal letters agree."""

    type: type
    parts: dict[str, str]
    shapes: dict[str, str]
    make: Callable[..., Relationship] | None = None


def _genomic(
    labels: pd.Index,
    description: str,
    calls: Array,
    names: pd.Index,
    alleles: Alleles | None,
    ploidy: int,
    coding: str,
    centres: Array,
    dropped: pd.Index,
    lazy: bool,
    standardised: bool,
) -> Genomic:
    genotypes = Genotypes(Calls(calls), labels, names, alleles, ploidy, coding)
    return Genomic(labels, description, genotypes, centres, dropped, lazy, standardised)


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


KINDS = {
    "covariance": Kind(GivenCovariance, _same("matrix"), {"matrix": "nn"}),
    "sparse_covariance": Kind(SparseCovariance, _same("matrix"), {"matrix": "nn"}),
    "precision": Kind(GivenPrecision, {"matrix": "inverse"}, {"matrix": "nn"}),
    "pedigree": Kind(
        Pedigree,
        _same("parents", "order") | {"variances": "self_relationships"} | _same("groups", "group_links", "notes"),
        {"parents": "pn", "order": "n", "variances": "n", "groups": "g", "group_links": "ng"},
    ),
    "pedigree_dominance": Kind(PedigreeDominance, _same("pedigree"), {}),
    "genomic": Kind(
        Genomic,
        {name: f"genotypes.{name}" for name in ("calls", "names", "alleles", "ploidy", "coding")}
        | _same("centres", "dropped", "lazy", "standardised"),
        {"calls": "nm", "names": "m", "centres": "m"},
        _genomic,
    ),
    "single_step": Kind(
        DenseStep,
        _same("pedigree", "genotyped", "correction", "W", "log_det_ratio", "notes", "genomic", "blend"),
        {"genotyped": "g", "correction": "gg", "W": "gg"},
    ),
    "low_rank_step": Kind(
        LowRankStep, _same("pedigree", "genotyped", "genomic", "blend", "tau", "omega", "notes"), {"genotyped": "g"}
    ),
    "apy": Kind(
        ProvenAndYoung, _same("core", "G_cc", "B", "m", "genomic"), {"core": "c", "G_cc": "cc", "B": "nc", "m": "n"}
    ),
    "kernel": Kind(KernelMatrix, _same("points", "kernel", "bandwidth") | {"block": "tile"}, {"points": "nd"}),
}
TAGS = {kind.type: tag for tag, kind in KINDS.items()}


def _from_markers(found: Parts) -> Parts:
    return found | {"centres": found["means"], "lazy": False}


def _from_lazy_markers(found: Parts) -> Parts:
    names = pd.RangeIndex(len(found["freq"]))
    counts = {"names": names, "alleles": None, "ploidy": 2, "coding": "dosage"}
    return found | counts | {"centres": 2 * found["freq"], "dropped": names[:0], "lazy": True}


# Format 1 has two tags for what is now "genomic".
GENOMIC_IN_FORMAT_1 = {"markers": _from_markers, "lazy_markers": _from_lazy_markers}


def parts(matrix: Relationship) -> tuple[str, Parts]:
    tag = TAGS.get(type(matrix))
    if tag is None:
        raise ValueError(f"a {type(matrix).__name__} cannot be saved. Pass the matrix as covariance(M).")
    paths = _same("labels", "description") | KINDS[tag].parts
    found = {name: attrgetter(path)(matrix) for name, path in paths.items()}
    if "calls" in found:
        found["calls"] = _in_memory(found["calls"])
        found["alleles"], found["other_alleles"] = found["alleles"] or (None, None)
    if "genomic" in found and type(found["genomic"]) not in TAGS:  # a dense H stands without it
        found["genomic"] = None
    return tag, found


def _in_memory(calls: Calls) -> Array:
    """Genotypes on disk or on a cluster are copied in, so that the file stands alone."""
    if not isinstance(calls.data, np.ndarray):
        n, p = calls.shape
        first = calls.read(slice(0, 1), slice(0, 1))
        advice = "Keep the fit's varcomp and blups instead."
        require_memory(2.0 * first.itemsize * n * p, "Copying the genotypes into the file", advice)
    return calls.read()


def build(tag: str, found: Parts) -> Relationship:
    if tag in GENOMIC_IN_FORMAT_1:
        return build("genomic", GENOMIC_IN_FORMAT_1[tag](found))
    if found.get("alleles") is not None:
        found = found | {"alleles": Alleles(found["alleles"], found.get("other_alleles"))}
    found = {"standardised": False, "genomic": None, "blend": None} | found  # earlier files do not say
    if found["blend"] is not None:
        found["blend"] = Blend(*found["blend"])
    kind = KINDS[tag]
    lengths = {"n": len(found["labels"]), "p": 2}
    for name, axes in kind.shapes.items():
        for axis, length in zip(axes, found[name].shape, strict=True):
            if lengths.setdefault(axis, length) != length:
                raise ValueError(f"the {name} of a {tag} has the wrong shape")
    if found["genomic"] is not None and found["genomic"].size != lengths.get("g", lengths["n"]):
        raise ValueError(f"the genomic of a {tag} has the wrong shape")
    make = kind.make or kind.type
    return make(found["labels"], found["description"], *(found[name] for name in kind.parts))
