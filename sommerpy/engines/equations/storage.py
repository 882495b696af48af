"""Where C lives: as one dense block, or on a fixed sparse pattern analysed once.

Both factorise C, or the part of it from row `first` on (ML leaves the fixed effects out), and both return an inverse
that is right wherever C has an entry and zero in the rows left out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from sommerpy.base.arrays import Array, Matrix, Sparse, entry_rows, narrowed, with_values
from sommerpy.engines.equations.congruence import Congruence
from sommerpy.engines.equations.latent import Unknowns
from sommerpy.engines.equations.patterns import ones_like, split_into
from sommerpy.linalg.cholesky import DenseCholesky, analyse
from sommerpy.linalg.signed import SignedCholesky

if TYPE_CHECKING:
    from sommerpy.linalg.sparse.factor import Analysis, SparseCholesky

CholeskyFactor: TypeAlias = "DenseCholesky | SignedCholesky | SparseCholesky"


class Factorised(NamedTuple):
    """The factor of C from some row on, and the way from it to an inverse that has the order of C."""

    factor: CholeskyFactor
    invert: Callable[[], Matrix]


@dataclass(frozen=True, eq=False)
class DenseStorage:
    """A single supernode, straight through LAPACK. Small models come here, and compile nothing."""

    unknowns: Unknowns

    @cached_property
    def congruence(self) -> Congruence:
        return Congruence(None)

    def assemble(self, data: Array, cores: list[Array], added: Sequence[Sparse] = ()) -> Array:
        """C, which may take the memory of W'R⁻¹W."""
        for matrix in added:
            data += matrix.toarray()
        unknowns = self.unknowns
        C = data if unknowns.known_roots is None else unknowns.known_roots.restrict(data)
        for term, span, core in zip(unknowns.terms, unknowns.spans, cores):
            term.add_dense_prior(C[span, span], core)
        return C

    def diagonal(self, C: Array) -> Array:
        return C.diagonal().copy()

    def _factor(self, C: Array, first: int) -> tuple[CholeskyFactor, Callable[[], Array]]:
        factor: DenseCholesky | SignedCholesky
        if self.unknowns.is_indefinite:
            factor = SignedCholesky(C, self.unknowns.is_negative[first:])
        else:
            factor = DenseCholesky(C, overwrite=not first)
        return factor, factor.inverse

    def factorise(self, C: Array, first: int = 0) -> Factorised:
        """The whole of C may be overwritten by its factor."""
        factor, invert = self._factor(C[first:, first:], first)
        return Factorised(factor, (lambda: np.pad(invert(), (first, 0))) if first else invert)

    def core_sums(self, S: Array) -> list[Array]:
        return [term.dense_core_sums(S[span, span]) for term, span in zip(self.unknowns.terms, self.unknowns.spans)]


@dataclass(frozen=True, eq=False)
class FullCholmodStorage(DenseStorage):
    """A mostly full C for a user who asked for CHOLMOD: dense products around its factor."""

    def _factor(self, C: Array, first: int) -> tuple[CholeskyFactor, Callable[[], Array]]:
        shape = C.shape
        factor = analyse(sparse.csr_array(np.ones(shape)), "cholmod").factorise(C.ravel())
        return factor, lambda: factor.selected_inverse().reshape(shape)


@dataclass(frozen=True, eq=False)
class SparseStorage:
    unknowns: Unknowns
    pattern: Sparse
    method: str
    _analyses: dict[int, Analysis] = field(default_factory=dict)

    @classmethod
    def of(cls, unknowns: Unknowns, data: Sparse, method: str) -> SparseStorage:
        """From the structural pattern of W'R⁻¹W. Λ'Λ adds what PEV needs."""
        root = ones_like(unknowns.root_pattern.ones())
        pattern = data + (root.T @ root + ones_like(unknowns.prior_pattern.ones()))
        return cls(unknowns, narrowed(ones_like(pattern.tocsr(), bool)), method)

    @cached_property
    def congruence(self) -> Congruence:
        return Congruence(self.pattern)

    def analysis(self, first: int = 0) -> Analysis:
        if first not in self._analyses:
            kept = self.pattern[first:, first:] if first else self.pattern
            self._analyses[first] = analyse(kept, self.method)
        return self._analyses[first]

    @cached_property
    def _prior_positions(self) -> Array:
        """Where each entry of the prior lies among those of C."""
        from sommerpy.linalg.sparse.sampled import on_pattern

        # The entries are numbered from one, so that zero collects the rest of the pattern.
        prior = self.unknowns.prior_pattern
        numbers = on_pattern(prior.matrix(np.arange(1.0, len(prior) + 1)), self.pattern).astype(np.int64)
        positions = np.empty(len(prior) + 1, dtype=np.int64)
        positions[numbers] = np.arange(len(numbers))
        return positions[1:]

    @cached_property
    def _diagonal_positions(self) -> Array:
        return np.flatnonzero(entry_rows(self.pattern) == self.pattern.indices)

    def _kept(self, first: int) -> Array:
        """Marks the entries of the pattern from row and column `first` on."""
        in_columns = self.pattern.indices >= first
        in_rows = np.arange(self.pattern.nnz) >= self.pattern.indptr[first]
        return in_columns & in_rows

    def assemble(self, data: Sparse, cores: list[Array], added: Sequence[Sparse] = ()) -> Array:
        """The values of C, in the memory of those of W'R⁻¹W."""
        from sommerpy.linalg.sparse.sampled import on_pattern

        for matrix in added:
            data.data += on_pattern(matrix, self.pattern)
        priors = [term.prior_values(core) for term, core in zip(self.unknowns.terms, cores)]
        data.data[self._prior_positions] += np.concatenate([np.zeros(0), *priors])
        return data.data

    def diagonal(self, C: Array) -> Array:
        return C[self._diagonal_positions]

    def factorise(self, C: Array, first: int = 0) -> Factorised:
        factor = self.analysis(first).factorise(C[self._kept(first)] if first else C)

        def invert() -> Sparse:
            pattern = self.pattern
            values = factor.selected_inverse()
            if first:
                values, kept = np.zeros(pattern.nnz), values
                values[self._kept(first)] = kept
            return with_values(pattern, values)

        return Factorised(factor, invert)

    def core_sums(self, S: Sparse) -> list[Array]:
        terms = self.unknowns.terms
        parts = split_into(S.data[self._prior_positions], [len(term.prior_pattern) for term in terms])
        return [term.core_sums(part) for term, part in zip(terms, parts)]
