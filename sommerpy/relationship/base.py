"""The one interface of a known covariance A over the main levels of a term."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators, panels, unit_columns
from sommerpy.base.labels import require_levels
from sommerpy.base.memory import require_room
from sommerpy.linalg.operators import PRODUCT_BYTES, Operator, Product
from sommerpy.relationship.roots import CovarianceRoot, Latent, dense_latent, latent_root

if TYPE_CHECKING:
    from sommerpy.relationship.pedigree import Pedigree


class LatentSize(NamedTuple):
    """What `Latent` would hold, known without computing it."""

    order: int  # an upper bound, where the rank is not known yet
    dense: bool  # B or Q is a full matrix


class SplitPrecision(NamedTuple):
    """A⁻¹ as a sparse matrix, plus a block among some `levels` that is known only by its products."""

    sparse: Sparse
    levels: Array
    block_times: Product
    block_diagonal: Array  # roughly, for a preconditioner
    log_det: Callable[[], float]  # log|A⁻¹|


class Relationship(Operator):
    """A known covariance over labelled levels.

    A kind is a frozen dataclass with `labels`, a `description`, `variances` and `multiply`. All else follows from
    those, and a kind overrides what it can do more cheaply. Whatever it caches is never pickled.
    """

    labels: pd.Index
    description: str  # how the input was read, for the summary: "pedigree of 1,309 individuals"
    notes: tuple[str, ...] = ()  # the warnings given when it was built
    is_identity: ClassVar[bool] = False

    def __repr__(self) -> str:
        return f"<{self.description}>"

    def __getstate__(self: Any) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    @abstractmethod
    def variances(self) -> Array:
        """The diagonal, which a kind may cache. Callers must not write to it."""

    @property
    def has_entries(self) -> bool:
        return True

    @property
    def is_indefinite(self) -> bool:
        """Whether it has small negative eigenvalues. It is then fitted as it is, while V is positive definite."""
        return False

    @property
    def ancestry(self) -> Pedigree | None:
        """The pedigree over the same labels, if A⁻¹ is that of a pedigree outside the block of `split_precision`."""
        return None

    @property
    def has_groups(self) -> bool:
        return self.ancestry is not None and len(self.ancestry.groups) > 0

    @property
    def group_fractions(self) -> pd.DataFrame | None:
        """Q, the share of each individual's genes that comes from each group. None if there are no groups."""
        if self.ancestry is None or not self.has_groups:
            return None
        groups = self.ancestry.groups
        require_room(self.size, len(groups), copies=3)
        return pd.DataFrame(self.ancestry.from_groups(np.eye(len(groups))), self.labels, groups, copy=False)

    @cached_property
    def group_precision(self) -> tuple[Sparse, Sparse]:
        """A⁻¹Q and Q'A⁻¹Q. Only the rows of the genotyped are full."""
        pedigree = self.ancestry
        assert pedigree is not None
        border, corner = pedigree.linked_precision()
        split = self.split_precision()
        if split is None:
            return border, corner
        count = len(pedigree.groups)
        Q = np.hstack(
            [pedigree.from_groups(unit_columns(count, run))[split.levels] for run in panels(count, self.size)]
        )
        products = split.block_times(Q)
        border = border + indicators(split.levels, self.size).T @ sparse.csr_array(products)
        return sparse.csr_array(border), corner + sparse.csr_array(Q.T @ products)

    @property
    def has_base(self) -> bool:
        """Whether its scale is defined: a variance of one is that of a founder, who is not inbred."""
        return False

    def record_scale(self, levels: Array) -> float:
        """The variance that a heritability ascribes to each of these levels."""
        if self.has_base or self.is_identity or not len(levels):
            return 1.0
        return float(self.variances[levels].mean())

    def relatedness(self, i: Array, j: Array) -> Array:
        """The covariances of pairs of different levels, to go with `record_scale`."""
        if len(np.unique(j)) < len(np.unique(i)):
            i, j = j, i
        distinct, row = np.unique(i, return_inverse=True)
        entries = np.empty(len(i))
        for run in panels(len(distinct), self.size, PRODUCT_BYTES):
            here = (run[0] <= row) & (row <= run[-1])
            entries[here] = self.rows(distinct[run])[row[here] - run[0], j[here]]
        return entries

    def diagonal(self) -> Array:
        return self.variances.copy()

    def typical_variance(self) -> float:
        """About the mean of the diagonal, for starting values. Override it where the diagonal is dear."""
        return float(self.variances.mean())

    def submatrix(self, ids: Iterable[object]) -> pd.DataFrame:
        """The covariance among these ids, in their order, as a dense frame. The rest of the matrix is not formed.

        Examples
        --------
        >>> import sommerpy as sp
        >>> sibs = pd.DataFrame({"id": ["a", "b"], "sire": "s", "dam": ["d", "e"]})
        >>> sp.pedigree(sibs).submatrix(["b", "a"])
              b     a
        b  1.00  0.25
        a  0.25  1.00
        """
        if not pd.api.types.is_list_like(ids):
            raise ValueError(f"submatrix takes a list of ids, such as [{ids!r:.60}].")
        return self._frame(require_levels(list(ids), self, "submatrix", "the matrix"))

    def to_frame(self) -> pd.DataFrame:
        """The covariance as a dense, labelled frame. It is refused if it cannot fit in memory."""
        return self._frame(np.arange(self.size))

    def _frame(self, index: Array) -> pd.DataFrame:
        require_room(len(index), len(index), copies=2)
        labels = self.labels[index]
        return pd.DataFrame(self.block(index), labels, labels, copy=True)

    def latent(self) -> Latent:
        """A as a root and a precision."""
        return dense_latent(self.block(np.arange(self.size)))

    def latent_size(self) -> LatentSize:
        """The size of `latent()`, at no cost."""
        return LatentSize(self.size, dense=True)

    def split_precision(self) -> SplitPrecision | None:
        """For an iterative route, if `latent()` would write out a large block."""
        return None

    def root(self) -> CovarianceRoot:
        """An F with FF' = A, which turns independent draws into correlated ones."""
        B, Q, _ = self.latent()
        return latent_root(self.size, B, Q)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Draws of u ~ N(0, A), one in each column."""
        F = self.root()
        return F.times(rng.standard_normal((F.order, count)))


@dataclass(frozen=True, eq=False)
class Independent(Relationship):
    """A = I: the levels are unrelated."""

    labels: pd.Index
    description: str = "independent levels"
    is_identity = True

    @property
    def variances(self) -> Array:
        return np.ones(self.size)

    def multiply(self, V: Array) -> Array:
        return V

    def block(self, index: Array) -> Array:
        return np.equal.outer(index, index).astype(float)

    def latent(self) -> Latent:
        return Latent(None, None, 0.0)

    def latent_size(self) -> LatentSize:
        return LatentSize(self.size, dense=False)
