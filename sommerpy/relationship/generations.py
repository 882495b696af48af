"""A pedigree by generations, within which nobody is another's ancestor. So each is one sparse product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse


class Generation(NamedTuple):
    """The columns are everyone in the order of `Generations`, and in `parents` the unknown-parent groups follow."""

    members: slice
    parents: Sparse  # a half at each parent
    offspring: Sparse  # a half at each offspring


@dataclass(frozen=True, eq=False)
class Generations:
    """All is in `order`, which lists the positions of the pedigree's labels, oldest first."""

    order: Array
    each: list[Generation]
    mendelian: Array  # d
    of_groups: Sparse  # for each group, a half at each individual whose parent it stands for

    @classmethod
    def of(cls, depths: Array, halves: Sparse, group_links: Sparse, mendelian: Array) -> Generations:
        order = np.argsort(depths, kind="stable")
        P = halves[order][:, order]
        links = group_links[order]
        parents = sparse.hstack([P, links], format="csr")
        offspring = sparse.csr_array(P.T)
        ends = np.cumsum(np.bincount(depths)).tolist()
        spans = map(slice, [0, *ends], ends)
        each = [Generation(span, parents[span], offspring[span]) for span in spans]
        return cls(order, each, mendelian[order], sparse.csr_array(links.T))
