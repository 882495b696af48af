"""A term's covariance over its coordinates, Σ = σ² K_1 ⊗ … ⊗ K_s, worked factor by factor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.covariance.factor import Factor, Parameter, Reported
from sommerpy.covariance.shape import TINY, DerivativeRows, DiagonalShape, Shape

FEW_PARAMETERS = 3  # with more, one table over a factor's levels costs less than a product with each derivative


@dataclass(frozen=True, eq=False)
class Scale(Factor):
    """σ², as a factor of one level. It leads every product."""

    is_linear = True

    @classmethod
    def create(cls, start: float | None = None, fixed: bool = False) -> Scale:
        value = 1.0 if start is None else start
        sigma2 = Parameter("sigma2", "scale", value, lower=0.0, units=((0, 1),), fixed=fixed, given=start is not None)
        return cls(pd.Index([""]), (sigma2,))

    def at(self, theta: Array) -> Shape:
        return DiagonalShape(theta, np.ones((1, 1)))


@dataclass(frozen=True, eq=False)
class Structure:
    """The factors of a term: its `Scale`, then the shaping factors, slowest index first."""

    factors: tuple[Factor, ...]

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(parameter for factor in self.factors for parameter in factor.parameters)

    @property
    def start(self) -> Array:
        return np.array([parameter.start for parameter in self.parameters])

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(factor.size for factor in self.factors)

    @property
    def size(self) -> int:
        return prod(self.sizes)

    @property
    def is_absolute(self) -> bool:
        return any(factor.is_absolute for factor in self.factors)

    @cached_property
    def slices(self) -> list[slice]:
        ends = np.cumsum([len(factor.parameters) for factor in self.factors])
        return [slice(end - len(factor.parameters), end) for factor, end in zip(self.factors, ends)]

    def split(self, theta: Array) -> Iterator[tuple[Factor, Array]]:
        return ((factor, theta[part]) for factor, part in zip(self.factors, self.slices))

    def at(self, theta: Array) -> Kronecker:
        return Kronecker(tuple(factor.at(part) for factor, part in self.split(theta)))

    def starting_at(self, theta: Array) -> Structure:
        return Structure(tuple(factor.starting_at(part) for factor, part in self.split(theta)))

    def coordinates(self) -> pd.Index:
        """Labels of the rows of Σ: the levels of a single shaping factor, or ``a:b`` for several."""
        levels = [factor.levels for factor in self.factors[1:]]
        if not levels:
            return pd.Index(["effect"])
        if len(levels) == 1:
            return levels[0]
        return pd.Index([":".join(map(str, cell)) for cell in pd.MultiIndex.from_product(levels)])

    def released(self, tied: Array) -> Structure:
        """The same model and start, in coordinates where no level is special.

        `tied` marks the tied parameters. A factor keeps its declared coordinates if a constraint is stated in them.
        The first released factor that can carry a scale takes over σ², which is then held at one.
        """
        held = tied | [parameter.is_held for parameter in self.parameters]
        held[0] |= self.is_absolute
        scale = self.factors[0]
        sigma2 = scale.parameters[0]
        factors = []
        carried = False
        for factor, part in zip(self.factors[1:], self.slices[1:]):
            if factor.is_absolute or not factor.can_release(held[part]) or (factor.carries_scale and held[0]):
                factors.append(factor)
                continue
            factor = factor.released()
            if factor.carries_scale and not carried:
                factor = factor.starting_at(factor.start * [sigma2.start**p.degree for p in factor.parameters])
                scale = replace(scale, parameters=(replace(sigma2, start=1.0, fixed=True, reference=True),))
                carried = True
            factors.append(factor)
        return Structure((scale, *factors))

    def approximate(self, sigma: Array) -> Array:
        """Parameters whose Σ is near `sigma`: each factor's from a partial trace, the scale from the whole one."""
        total = np.trace(sigma)
        theta = self.start
        theta[0] = 1.0
        for axis, factor in enumerate(self.factors[1:], start=1):
            blocks = (prod(self.sizes[:axis]), factor.size, prod(self.sizes[axis + 1 :]))
            partial_trace = np.einsum("aibajb->ij", sigma.reshape(*blocks, *blocks))
            K = partial_trace / total if total > 0 else np.eye(factor.size)
            theta[self.slices[axis]] = factor.approximate(K)
        scale = total / self.at(theta).diagonal().sum()
        return theta * scale ** self.scale_degrees()

    def at_held_variances(self, theta: Array) -> Array:
        """θ with the levels of an absolute factor rescaled to the variances that it holds."""
        theta = theta.copy()
        for factor, values in self.split(theta):
            ratios = np.ones(factor.size)
            for parameter, value in zip(factor.parameters, values):
                if factor.is_absolute and parameter.fixed and parameter.variance_of is not None and value > 0:
                    ratios[parameter.variance_of] = parameter.start / value
            values[:] = factor.rescaled(values, ratios)
        return theta

    def scale_degrees(self) -> Array:
        """Multiplying each parameter by c ** degree multiplies Σ by c: through σ², or the factor that took it over."""
        carrier = next((axis for axis, factor in enumerate(self.factors) if not factor.is_normalised), 0)
        degrees = np.zeros(len(self.parameters))
        degrees[self.slices[carrier]] = [parameter.degree for parameter in self.factors[carrier].parameters]
        return degrees

    def report(self, theta: Array) -> list[tuple[str, Reported]]:
        """The rows of `varcomp`, each with its factor's name."""
        return self._named(theta, reported=True)

    def natural(self, theta: Array) -> list[tuple[str, Reported]]:
        """The natural parameters, each with its factor's name."""
        return self._named(theta, reported=False)

    def values(self, theta: Array, reported: bool) -> Array:
        """Those of `report`, or else of `natural`.

        The first factor that has parameters absorbs the whole scale, and the others are relative to one level.
        """
        sigma2 = theta[0] if reported else theta[0] * prod(factor.first_variance for factor in self.factors)
        if not self._shaping:
            return np.array([sigma2])
        first, *others = ((factor, theta[part]) for factor, part in self._shaping)
        corners = [_reference_variance(*other) for other in others]
        scale = sigma2 * prod(corners)
        degrees = self._degrees[reported]
        parts = [first[0].values(first[1], reported) * scale ** degrees[0]]
        if not degrees[0].any():
            parts.insert(0, np.array([_reference_variance(*first) * scale]))
        for (factor, part), corner, own in zip(others, corners, degrees[1:]):
            parts.append(factor.values(part, reported) * (1 / corner) ** own)
        return np.concatenate(parts)

    @cached_property
    def _shaping(self) -> list[tuple[Factor, slice]]:
        """Those that have parameters. An absolute one comes first, so that its variances are shown as they are."""
        shaping = [(factor, part) for factor, part in zip(self.factors[1:], self.slices[1:]) if factor.parameters]
        return sorted(shaping, key=lambda pair: not pair[0].is_absolute)

    @cached_property
    def _rows(self) -> dict[bool, list[list[Reported]]]:
        """Of each such factor, for their names and degrees: by whether they are the reported ones."""
        return {
            True: [factor.report(factor.start) for factor, _ in self._shaping],
            False: [factor.natural(factor.start) for factor, _ in self._shaping],
        }

    @cached_property
    def _degrees(self) -> dict[bool, list[Array]]:
        return {
            reported: [np.array([row.degree for row in rows], dtype=float) for rows in by_factor]
            for reported, by_factor in self._rows.items()
        }

    def _named(self, theta: Array, reported: bool) -> list[tuple[str, Reported]]:
        named = [] if self._shaping else [("", Reported("sigma2", 1.0, 1))]
        for position, ((factor, _), rows) in enumerate(zip(self._shaping, self._rows[reported])):
            if position == 0 and not any(row.degree for row in rows):
                named.append((factor.name, Reported(factor.scale_name, 1.0, 1)))
            for row in rows:
                relative = "relative_" if position > 0 and row.degree else ""
                named.append((factor.name, row._replace(name=relative + row.name)))
        values = self.values(theta, reported)
        return [(owner, row._replace(value=value)) for (owner, row), value in zip(named, values, strict=True)]

    def from_natural(self, values: Array) -> Array:
        """A θ that has these natural parameters."""
        theta = self.start
        theta[0] = 1.0
        remaining = values
        for factor, part in reversed(self._shaping):  # since σ² may lead the values
            count = len(factor.natural(factor.start))
            remaining, own = np.split(remaining, [len(remaining) - count])
            theta[part] = with_unit_reference(factor, factor.from_natural(own))
        unscaled = [reported for _, reported in self.natural(theta)]
        absorbing = [i for i, (name, _, degree) in enumerate(unscaled) if degree and not name.startswith("relative_")]
        largest = max(absorbing, key=lambda i: abs(unscaled[i].value))
        _, value, degree = unscaled[largest]
        scale = abs(values[largest] / value) ** (1 / degree) if value else 1.0
        return theta * scale ** self.scale_degrees()


def with_unit_reference(factor: Factor, theta: Array) -> Array:
    """θ on the scale at which a normalised factor holds its reference. At a zero scale any ratios will do."""
    degrees = np.array([p.degree for p in factor.parameters])
    for parameter, value in zip(factor.parameters, theta):
        if parameter.reference and parameter.fixed:
            if not value:
                return np.where(degrees, factor.start, theta)
            return theta / value ** (degrees / parameter.degree)
    return theta


def _reference_variance(factor: Factor, theta: Array) -> float:
    """What relative variances are relative to: the first level's, or the first that has not vanished."""
    if factor.is_normalised:
        return 1.0
    variances = factor.at(theta).diagonal()
    first = np.argmax(variances > 1e-30 * variances.max())
    return max(variances[first], TINY)


@dataclass(frozen=True, eq=False)
class Kronecker:
    """Σ at one point. Parameters run through the shapes in order; the first shape is σ²."""

    shapes: tuple[Shape, ...]

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(shape.size for shape in self.shapes)

    @property
    def is_diagonal(self) -> bool:
        return all(shape.is_diagonal for shape in self.shapes)

    def matrix(self) -> Array:
        return _kronecker_product([shape.matrix() for shape in self.shapes])

    def diagonal(self) -> Array:
        return reduce(np.multiply.outer, [shape.diagonal() for shape in self.shapes]).ravel()

    def unfold(self, V: Array, axis: int) -> Array:
        """V with the index of one factor in its rows."""
        size = self.sizes[axis]
        slower = prod(self.sizes[:axis])
        return V.reshape(slower, size, -1).swapaxes(0, 1).reshape(size, -1)

    def _fold(self, V: Array, axis: int) -> Array:
        """The inverse of `unfold`, for one matrix or a stack of them."""
        stack = V.shape[:-2]
        folded = V.reshape(*stack, self.sizes[axis], prod(self.sizes[:axis]), -1).swapaxes(-2, -3)
        return folded.reshape(*stack, prod(self.sizes), -1)

    def apply(self, V: Array, skip: int | None = None) -> Array:
        """Σ V, leaving out the factor at position `skip`."""
        for axis, shape in enumerate(self.shapes):
            if axis != skip:
                V = self._fold(shape.apply(self.unfold(V, axis)), axis)
        return V

    def apply_derivatives(self, V: Array) -> Array:
        """∂Σ V for each parameter, as (parameters, coordinates, columns of V)."""
        by_factor = []
        for axis, shape in enumerate(self.shapes):
            if shape.count:
                others_applied = self.unfold(self.apply(V, skip=axis), axis)
                by_factor.append(self._fold(shape.apply_derivatives(others_applied), axis))
        return np.concatenate(by_factor)

    def derivative_forms(self, U: Array, W: Array, count: int) -> Array:
        """tr(U_c' ∂Σ W_c) as (parameters, count). U_c and W_c are every count-th column, and U_c W_c' is symmetric."""
        by_factor = []
        for axis, shape in enumerate(self.shapes):
            if not shape.count:
                continue
            left = self.unfold(U, axis).reshape(shape.size, -1, count)
            right = self.unfold(self.apply(W, skip=axis), axis).reshape(left.shape)
            if shape.count <= FEW_PARAMETERS:
                changes = shape.apply_derivatives(right.reshape(shape.size, -1))
                by_factor.append(np.einsum("kaic,aic->kc", changes.reshape(-1, *left.shape), left))
            else:
                pairs = zip(np.moveaxis(left, 2, 0).copy(), np.moveaxis(right, 2, 0).copy())
                by_factor.append(np.column_stack([shape.contract(u @ w.T) for u, w in pairs]))
        return np.vstack(by_factor)

    def derivative_rows(self, V: Array, skip: int | None = None) -> DerivativeRows:
        """`apply_derivatives`, without the rows known to be zero, and the parameters of the factor at `skip`."""
        coordinates = np.arange(len(V))[:, None]
        parts = [DerivativeRows(np.arange(0), np.arange(0), V[:0])]
        first = 0
        for axis, shape in enumerate(self.shapes):
            if shape.count and axis != skip:
                own = shape.derivative_rows(self.unfold(self.apply(V, skip=axis), axis))
                rows = self.unfold(coordinates, axis)[own.levels]  # the coordinates that have each level
                parameters = np.repeat(first + own.parameters, rows.shape[1])
                parts.append(DerivativeRows(parameters, rows.ravel(), own.values.reshape(rows.size, V.shape[1])))
            first += shape.count
        return DerivativeRows.joined(parts)

    def _by_factor(self, a: Array, b: Array) -> list[tuple[Shape, Array, Array]]:
        """Each shape, with its own levels in the coordinate pairs (a, b)."""
        strides = [prod(self.sizes[axis + 1 :]) for axis in range(len(self.shapes))]
        return [(s, a // stride % s.size, b // stride % s.size) for s, stride in zip(self.shapes, strides)]

    def sample(self, a: Array, b: Array) -> list[Array]:
        """Each factor's entries at the coordinate pairs (a, b), which broadcast. Their product is Σ[a, b]."""
        return [shape.sample(i, j) for shape, i, j in self._by_factor(a, b)]

    def among(self, a: Array) -> Array:
        """Σ over some coordinates, which are distinct and in order."""
        if len(a) == prod(self.sizes):
            return self.matrix()
        return np.atleast_2d(reduce(np.multiply, self.sample(a[:, None], a)))

    def contract_among(self, T: Array, a: Array) -> Array:
        """`contract` for a table over such coordinates. Over all of them, the other factors are summed out first."""
        if len(a) < prod(self.sizes):
            return self.contract(T, a[:, None], a)
        matrices = [shape.matrix() for shape in self.shapes]
        by_factor = [np.zeros(0)]
        for axis, shape in enumerate(self.shapes):
            if shape.count:
                slower = _kronecker_product(matrices[:axis])
                faster = _kronecker_product(matrices[axis + 1 :])
                sizes = (len(slower), shape.size, len(faster))
                by_factor.append(shape.contract(_summed_out(T.reshape(sizes * 2), slower, faster)))
        return np.concatenate(by_factor)

    def contract(self, T: Array, a: Array, b: Array) -> Array:
        """Σ T ∘ ∂Σ[a, b] for each parameter. The table T is symmetric, and given at pairs (a, b) that may repeat."""
        factors = self._by_factor(a, b)
        samples = [shape.sample(i, j) for shape, i, j in factors]
        return np.concatenate(
            [
                shape.contract_sample(T * product_without(samples, axis), i, j)
                for axis, (shape, i, j) in enumerate(factors)
                if shape.count
            ]
        )


def _kronecker_product(matrices: Sequence[Array]) -> Array:
    """Whole rows are multiplied at once, which is quicker than `np.kron` for small factors."""
    total = np.ones((1, 1))
    for K in matrices:
        rows = np.repeat(total, len(K), axis=1)[:, None, :] * np.tile(K, len(total))
        total = rows.reshape(len(total) * len(K), -1)
    return total


def _summed_out(T: Array, slower: Array, faster: Array) -> Array:
    """Σ T[a, i, c, b, j, d] · slower[a, b] · faster[c, d], with the larger sum first."""
    if len(faster) >= len(slower):
        return np.asarray(np.einsum("aibj,ab->ij", np.einsum("aicbjd,cd->aibj", T, faster), slower))
    return np.asarray(np.einsum("icjd,cd->ij", np.einsum("aicbjd,ab->icjd", T, slower), faster))


def product_without(items: Sequence[Array], position: int) -> Array:
    return reduce(np.multiply, [item for index, item in enumerate(items) if index != position], np.ones(()))
