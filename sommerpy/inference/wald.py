"""The Wald table of the fixed terms.

With Φ = Var(β̂), write Φ⁻¹ = U'U, so that Uβ̂ has independent entries of variance one. A term's contrast L is what
its columns of U add to those of the terms that it is adjusted for, and its statistic is ‖Lβ̂‖².

Many fixed effects would make U cost more than the fit. With S the columns of a term and of all that follow it, and
z_S = Φ_SS⁻¹β̂_S, the statistic is also (z_S − z_T)'Φ(z_S − z_T), where T is S without the term. Conjugate gradients
find z from a few products with Φ, since least squares is close to Φ_SS⁻¹.

Under separation the table is that of the other records, and of the columns that these determine.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.checks import choice
from sommerpy.base.memory import require_memory
from sommerpy.design.aliasing import find_aliasing
from sommerpy.design.build import Design
from sommerpy.design.groups import plain_part, written_out
from sommerpy.formula.arguments import as_list
from sommerpy.formula.identity import TermIdentity, TermKey, find
from sommerpy.inference.determined import Determined, determined_part
from sommerpy.inference.small_sample import JOINT_FLOPS, Denominators, f_pvalue
from sommerpy.linalg.least_squares import LeastSquares, column_lengths, conditioning
from sommerpy.linalg.randomised.conjugate import conjugate_gradients
from sommerpy.optimize.outcome import Estimate

FEW_COLUMNS = 50  # for each term: up to here U costs no more solves than conjugate gradients do
MAX_ITERATIONS = 500
TOLERANCE = 1e-13


def wald_table(
    design: Design, denominators: Denominators, ss_type: str, method: str, terms: TermKey | Sequence[TermKey] | None
) -> pd.DataFrame:
    conditional = choice("ssType", ss_type, ("incremental", "conditional")) == "conditional"
    labels = [term.label for term in design.fixed.terms]
    is_approximate = method == "kr" and denominators.kr.root.information == "average"
    df = denominators.constant(method)
    determined = determined_part(design, denominators.estimate)
    if determined.estimate is not denominators.estimate:
        denominators = replace(denominators, estimate=determined.estimate)
    tests = _Tests(design, determined, conditional)
    wanted = _positions(terms, labels)
    rows = [_row(tests, term, denominators, method, df) for term in wanted]
    index = pd.Index([labels[term] for term in wanted], name="term")
    table = pd.DataFrame(rows, index, ["Df", "denDF", "Wald", "F_value", "p_value"])
    return table.assign(information="average") if is_approximate else table


def _row(
    tests: _Tests, term: int, denominators: Denominators, method: str, df: float | None
) -> tuple[int, float, float, float, float]:
    """`df` is the denominator of a method that gives all terms the same."""
    estimate = denominators.estimate
    is_small = estimate.route.is_exact and estimate.problem.height * len(estimate.beta) ** 2 <= JOINT_FLOPS
    wants_contrasts = method == "kr" or (method == "satterthwaite" and is_small)
    leading = None if wants_contrasts else tests.leading_contrast(term)
    if leading is None:
        L = tests.contrast(term)
        q = len(L)
    else:
        q = len(tests.columns([term]))
    if not q:
        return 0, np.nan, np.nan, np.nan, np.nan

    if leading is None:
        effects = L @ estimate.beta
        statistic = effects @ effects
    else:
        statistic = float(leading @ estimate.fixed_covariance(leading[:, None])[:, 0])
    F = statistic / q
    if method == "kr":
        F, df = denominators.f_test(L, effects, method)
    elif df is None:
        df = denominators.whitened_df(L, effects) if leading is None else denominators.leading_df(leading)
    return q, df, statistic, F, f_pvalue(F, q, df)


def _positions(terms: TermKey | Sequence[TermKey] | None, labels: list[str]) -> list[int]:
    if terms is None:
        return list(range(len(labels)))
    identities = [TermIdentity.of(label) for label in labels]
    return [find(key, identities, "fixed term") for key in as_list(terms)]


@dataclass(frozen=True, eq=False)
class _Tests:
    design: Design
    determined: Determined
    conditional: bool
    _solved: dict[frozenset[int], Array | None] = field(default_factory=dict)  # z_S, by the terms not in S

    @property
    def estimate(self) -> Estimate:
        return self.determined.estimate

    @cached_property
    def _reorders_aliases(self) -> bool:
        """In another order other columns would be dropped, so a test must start from them all."""
        terms = enumerate(self.design.fixed.formula_terms)
        return self.conditional and any(len(self.columns([i])) < len(term.full_columns) for i, term in terms)

    @cached_property
    def _blocks(self) -> list[Sparse]:
        """Each term's columns over the records."""
        fixed = self.design.fixed
        blocks = [written_out(fixed.X[:, term.columns]) for term in fixed.terms]
        if self._reorders_aliases:
            full, _ = fixed.formula_rows(self.design.records)
            for position, term in enumerate(fixed.formula_terms):
                blocks[position] = full[:, term.full_columns]
        return [block[self.determined.rows] for block in blocks]

    def _adjusted_for(self, term: int) -> list[int]:
        if not self.conditional:
            return list(range(term))
        adjusted_for = []
        for other in range(len(self.design.fixed.terms)):
            if other == term:
                continue
            # Terms that contain each other, as x and I(x^2) do, stay in the formula's order.
            if not self._contains(other, term) or (other < term and self._contains(term, other)):
                adjusted_for.append(other)
        return adjusted_for

    def _contains(self, outer: int, inner: int) -> bool:
        terms = self.design.fixed.terms
        if terms[outer].is_apart_from(terms[inner]):
            return False
        if terms[outer].variables >= terms[inner].variables:
            return True
        if not self._reorders_aliases or not terms[outer].variables:
            return False
        probe = self._blocks[inner] @ np.random.default_rng(0).normal(size=self._blocks[inner].shape[1])
        span = sparse.hstack([sparse.csr_array(np.ones((len(probe), 1))), self._blocks[outer]], format="csr")
        return bool(linalg.norm(LeastSquares(span).residuals(probe)) <= 1e-7 * linalg.norm(probe - probe.mean()))

    def columns(self, terms: list[int]) -> Array:
        """Their positions in the β of `estimate`."""
        is_kept = self.determined.columns
        own = np.concatenate([np.zeros(0, int), *(self.design.fixed.terms[term].columns for term in terms)])
        return np.asarray((np.cumsum(is_kept) - 1)[own[is_kept[own]]])

    @cached_property
    def _root(self) -> Array:
        """U, found in a basis where covariates with large offsets cost no accuracy."""
        p = len(self.estimate.beta)
        require_memory(64.0 * p**2, f"This Wald table of {p:,} fixed effects", "Use the default ssType and denDF.")
        K = np.linalg.inv(conditioning(plain_part(self.estimate.problem.X)).toarray())
        height = sum(max(term.Z.shape) for term in self.estimate.problem.terms)
        phi = np.hstack([K @ self.estimate.fixed_covariance(K[part].T) for part in panels(p, height)])
        return np.asarray(linalg.solve_triangular(linalg.cholesky(phi, lower=True), K, lower=True))

    def contrast(self, term: int) -> Array:
        order = [*self._adjusted_for(term), term]
        U = self._root
        if self._reorders_aliases:
            X = sparse.hstack([self._blocks[i] for i in order], format="csr")
            kept = find_aliasing(X).kept
            regression = LeastSquares(written_out(self.determined.X))
            first_of_term = X.shape[1] - self._blocks[term].shape[1]
            q = kept[first_of_term:].sum()
            X = X[:, kept]
            parts = [regression.coefficients(X[:, part].toarray()) for part in panels(X.shape[1], X.shape[0])]
            columns = U @ np.hstack(parts)
        else:
            q = len(self.columns([term]))
            columns = U[:, self.columns(order)]
        Q, _ = linalg.qr(columns, mode="economic")
        added = Q[:, columns.shape[1] - q :]
        return np.asarray(added.T @ U)

    def leading_contrast(self, term: int) -> Array | None:
        """z_S − z_T, whose variance is the statistic, or None where U is the better way."""
        if self._reorders_aliases or len(self.estimate.beta) <= FEW_COLUMNS * len(self.design.fixed.terms):
            return None
        earlier = self._adjusted_for(term)
        sets = frozenset(earlier), frozenset([*earlier, term])
        for terms in set(sets) - self._solved.keys():
            self._solved[terms] = self._precision_times_beta(self.columns(sorted(terms)))
        with_term, without = (self._solved[terms] for terms in sets)
        if with_term is None or without is None:
            return None
        return with_term - without

    @cached_property
    def _standardised(self) -> Sparse:
        """X, with each record divided by roughly its standard deviation."""
        pairs = zip(self.estimate.problem.terms, self.estimate.point.covariances)
        variances = sum(term.Z.power(2) @ np.repeat(sigma.diagonal(), term.shape[1]) for term, sigma in pairs)
        return sparse.diags_array(1 / np.sqrt(variances), format="csr") @ written_out(self.estimate.problem.X)

    def _precision_times_beta(self, earlier: Array) -> Array | None:
        """z_S, with zeros in the `earlier` columns, which are not in S. None if it does not converge."""
        X = self._standardised
        # With D the lengths of the columns in S, and zero elsewhere, DΦD w = Dβ̂ is free of units, and z = Dw.
        lengths = column_lengths(sparse.csc_array(X))[:, None]
        inside = np.ones(lengths.shape)
        inside[earlier] = 0.0
        D = inside * lengths
        b = D * self.estimate.beta[:, None]
        if not b.any():
            return np.zeros(len(b))
        adjust = LeastSquares(X[:, earlier]).residuals if len(earlier) else np.asarray

        def adjusted(w: Array) -> Array:
            return adjust(X @ (w / lengths))

        solution = conjugate_gradients(
            multiply=lambda w: D * self.estimate.fixed_covariance(D * w),
            B=b,
            precondition=lambda r: inside * (X.T @ adjusted(r)) / lengths,
            # Relative to what the columns explain, which is far less than ‖b‖ where a covariate has a large offset.
            tol=TOLERANCE * linalg.norm(adjusted(b)) / linalg.norm(b),
            limit=MAX_ITERATIONS,
        )
        return (D * solution.x)[:, 0] if solution.converged.all() else None
