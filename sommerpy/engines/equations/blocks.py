"""The environments' blocks of block-Schur, and how each meets the border.

A block gives a small dense gram matrix over the columns of W₀ that it touches. Terms on the same lines have the same
columns there, which are kept once, with their rows of Λ added up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from sommerpy.base.arrays import Array, Sparse, count_within, narrowed, number_rows, used_columns, with_values
from sommerpy.engines.equations.kernels import DenseKernel, SparseKernel, halved
from sommerpy.engines.equations.latent import Unknowns

Kernels: TypeAlias = dict[int, SparseKernel | DenseKernel]  # by the position of the term


class EnvironmentBlock(NamedTuple):
    records: Array
    kernels: Kernels
    touched: Array  # the columns of W₀ that its records have
    W0t: Sparse  # W₀' at those columns and records
    distinct: Sparse  # the rows of that, without repeats
    first: int  # of its entries, among those of the blocks' gram matrices end to end

    def within(self, values: Array) -> Array:
        """A view of its own gram matrix."""
        width = self.distinct.shape[0]
        return values[self.first : self.first + width**2].reshape(width, width)


class FactoredBlock(NamedTuple):
    block: EnvironmentBlock
    inverse: Array  # V_e⁻¹
    log_det: float
    rounding: float

    def projection(self, fitted: Array) -> Array:
        """P_ee, given the blocks of ΛC⁻¹Λ' end to end."""
        Y = self.block.distinct @ self.inverse
        return self.inverse - Y.T @ (self.block.within(fitted) @ Y)

    def projection_entries(self, fitted: Array) -> Callable[[Array, Array], Array]:
        """From records i and j to those entries of P_ee. With F = H + H' for a triangular H, Y'FY = Y'HY + Y'H'Y."""
        Yt = np.ascontiguousarray((self.block.distinct @ self.inverse).T)
        H = halved(np.array(self.block.within(fitted), order="C").T).T
        HYt = blas.dtrmm(1.0, H, Yt.T, lower=True).T

        def entries(i: Array, j: Array) -> Array:
            return self.inverse[i, j] - np.einsum("kc,kc->k", Yt[i], HYt[j]) - np.einsum("kc,kc->k", Yt[j], HYt[i])

        return entries


class Blocks(NamedTuple):
    each: list[EnvironmentBlock]
    gram_pattern: Sparse  # their gram matrices along a diagonal
    stacked_root: Sparse  # their rows of Λ, end to end. Its values are the positions of its entries in Λ

    @classmethod
    def of(cls, members: list[Array], kernels: list[Kernels], W0: Sparse, unknowns: Unknowns) -> Blocks:
        ends = np.cumsum([unknowns.flat, *(term.root_pattern.shape[0] for term in unknowns.terms)])
        blocks = []
        root_rows = []
        repeats = []
        first = 0
        for records, own in zip(members, kernels):
            touched, rows = used_columns(W0[records])
            W0t = rows.T.tocsr()
            numbers = _number_repeats(W0t, term_of=np.searchsorted(ends, touched, side="right"))
            _, firsts, counts = np.unique(numbers, return_index=True, return_counts=True)
            blocks.append(EnvironmentBlock(records, own, touched, W0t, W0t[firsts], first))
            root_rows.append(touched[np.argsort(numbers, kind="stable")])
            repeats.append(counts)
            first += len(firsts) ** 2

        pattern = unknowns.root_pattern
        root = pattern.matrix(np.arange(len(pattern)))[np.concatenate(root_rows)]
        starts = root.indptr[np.append(0, np.cumsum(np.concatenate(repeats)))]
        stacked = sparse.csr_array((root.data, root.indices, starts), (len(starts) - 1, root.shape[1]))
        return cls(blocks, _along_diagonal(np.array([len(counts) for counts in repeats])), narrowed(stacked))

    def congruence(self, grams: Array, root: Array) -> tuple[Sparse, Sparse]:
        """M and A of the equations, from the values of the gram matrices and of Λ."""
        return with_values(self.gram_pattern, grams), with_values(self.stacked_root, root[self.stacked_root.data])


def _number_repeats(rows: Sparse, term_of: Array) -> Array:
    """Equal rows share a number, unless they are of one term, whose rows of Λ may overlap."""
    probes = np.random.default_rng(0).random((rows.shape[1], 2))
    fingerprints = number_rows((rows @ probes).T)
    turn_in_term = count_within(number_rows([fingerprints, term_of]))
    return number_rows([fingerprints, turn_in_term])


def _along_diagonal(widths: Array) -> Sparse:
    lefts = np.cumsum(widths) - widths
    columns = [np.tile(np.arange(left, left + width, dtype=np.int32), width) for left, width in zip(lefts, widths)]
    indptr = np.append(0, np.cumsum(np.repeat(widths, widths)))
    shape = (widths.sum(),) * 2
    return narrowed(sparse.csr_array((np.ones(indptr[-1], bool), np.concatenate(columns), indptr), shape))
