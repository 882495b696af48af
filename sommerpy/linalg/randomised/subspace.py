"""One subspace that solves (Σ_j θ_j K_j + σ I) x = b for every θ, σ and b that a fit visits.

It keeps an orthonormal basis W, the images K_j W and the small matrices W'K_j W. A solve takes the Galerkin solution

    x = W (Σ_j θ_j W'K_j W + σ I)⁻¹ W'b,

and adds the residuals to W until they are small: block conjugate gradients that forget nothing. K + μI has the same
Krylov space for every μ, so with one K the later solves need few new products or none. A basis that starts with a
low-rank approximation of K deflates the large eigenvalues, as its preconditioner would.

Once the basis is full, plain preconditioned conjugate gradients finish from the Galerkin solution. Their corrections
join a bounded reserve, which gives the next solves their warm starts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from sommerpy.base.arrays import Array
from sommerpy.linalg.operators import Product, column_dots
from sommerpy.linalg.products import product
from sommerpy.linalg.randomised.conjugate import Solution, conjugate_gradients

NARROW = 256  # a wider block of right-hand sides would flood the basis, so it only starts from it


@dataclass(frozen=True, eq=False)
class ShiftedSystem:
    """Σ_j weights_j K_j + shift · I, the way to a preconditioner if one is needed, and when to stop."""

    weights: Array
    shift: float
    preconditioner: Callable[[], Product]
    tol: Array | float
    limit: int


class Subspace:
    """The systems are those of S K_j S, on the range of the orthogonal projection S that `project` applies."""

    def __init__(self, kernels: Sequence[Product], project: Product, size: int, room: int, reserve: int) -> None:
        self.kernels = kernels
        self.project = project
        self.room = room
        self.dimension = 0
        most = room + reserve
        # Vectors lie in rows, so that memory is touched only as the basis grows.
        self._basis = np.empty((most, size))
        self._images = np.empty((len(kernels), most, size))
        self._grams = np.zeros((len(kernels), most, most))

    @property
    def basis(self) -> Array:
        """W'."""
        return self._basis[: self.dimension]

    @property
    def grams(self) -> Array:
        """W'K_j W for each j."""
        return self._grams[:, : self.dimension, : self.dimension]

    def extend(self, block: Array, is_residual: bool = False) -> int:
        """Add to the basis the directions of `block` that it lacks, as far as they fit. Returns their number.

        A Galerkin residual is orthogonal to the basis already, but for rounding.
        """
        first = self.dimension
        block = block / np.maximum(np.sqrt(column_dots(block, block)), 1e-300)
        # Twice, since the first pass magnifies the rounding error of columns that were nearly in the span.
        for least, is_clear in ((1e-12, is_residual), (0.25, False)):
            if not is_clear:
                block = self.project(block)
                block -= product(product(block.T, self.basis.T), self.basis).T
            squares, directions = np.linalg.eigh(block.T @ block)
            kept = np.flatnonzero(squares > least)[::-1][: len(self._basis) - first]
            if not len(kept):
                return 0
            block = block @ (directions[:, kept] / np.sqrt(squares[kept]))
        new = slice(first, first + block.shape[1])
        self._basis[new] = block.T
        self.dimension = new.stop
        for kernel, images, gram in zip(self.kernels, self._images, self._grams):
            images[new] = kernel(block).T
            gram[new, : new.stop] = product(images[new], self.basis.T)
            gram[:first, new] = gram[new, :first].T
        return block.shape[1]

    def reduced(self, system: ShiftedSystem) -> Array:
        """W'VW, for the system's matrix V."""
        return np.tensordot(system.weights, self.grams, 1) + system.shift * np.eye(self.dimension)

    def multiply(self, system: ShiftedSystem, X: Array) -> Array:
        """V X, not projected."""
        VX = system.shift * X
        for weight, kernel in zip(system.weights, self.kernels):
            if weight:
                VX = VX + weight * kernel(X)
        return VX

    def _galerkin(self, system: ShiftedSystem, right: Array) -> tuple[Array, Array]:
        """X and VX, from W'B."""
        factor = linalg.cho_factor(self.reduced(system))
        c = linalg.cho_solve(factor, right).T
        X = product(c, self.basis)
        VX = system.shift * X
        for weight, images in zip(system.weights, self._images):
            VX += product(weight * c, images[: self.dimension])
        return X.T, VX.T

    def solve(self, system: ShiftedSystem, B: Array, tick: Callable[[], object]) -> tuple[Solution, Array]:
        """The X in the range of S with S V X = S B, and V X."""
        rounding = 1e-14 * linalg.norm(B, axis=0)
        B = self.project(B)
        goal = np.maximum(system.tol * linalg.norm(B, axis=0), rounding)
        steps = np.zeros(B.shape[1], dtype=int)
        narrow = B.shape[1] <= NARROW
        right = np.zeros((0, B.shape[1]))
        while True:
            right = np.vstack([right, product(self.basis[len(right) :], B)])
            X, VX = self._galerkin(system, right)
            R = B - self.project(VX)
            left = np.sqrt(column_dots(R, R))
            unsolved = left > goal
            if not unsolved.any() or steps.max() >= system.limit:
                return Solution(X, steps, ~unsolved, None), VX
            can_grow = narrow and self.dimension < self.room
            added = self.extend(R[:, unsolved], is_residual=True) if can_grow else 0
            if not added:
                break
            steps += unsolved
            tick()
        precondition = system.preconditioner()
        rest = conjugate_gradients(
            lambda V: self.project(self.multiply(system, V)),
            self.project(R),
            lambda V: self.project(precondition(V)),
            goal / np.maximum(left, 1e-300),
            system.limit - steps.max(),
            tick=tick,
        )
        X = X + rest.x
        VX = VX + self.multiply(system, rest.x)
        if narrow:
            if self.dimension + unsolved.sum() > len(self._basis):
                self.dimension = min(self.dimension, self.room)
            self.extend(X)
        return Solution(X, steps + rest.iterations, rest.converged, None), VX
