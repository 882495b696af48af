"""REML for y = Xβ + g + e from arrays, with Var(g) = σ²_g G: sketched, or exact for comparison.

Both build a problem, hand it to the same `climb` as any fit, and label the estimate.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress, pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import linalg, sparse

from sommerpy.base.arrays import Array, dense
from sommerpy.base.checks import choice, fraction, whole_number
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import ConvergenceWarning, few
from sommerpy.control import Control, Convergence, Execution, Solve
from sommerpy.covariance.structure import Scale, Structure
from sommerpy.design.problem import Problem, Term
from sommerpy.engines.base import Engine
from sommerpy.engines.direct import Direct
from sommerpy.engines.planner import Plan
from sommerpy.engines.sketch import Sketch
from sommerpy.linalg.randomised.traces import trace_est
from sommerpy.optimize.estimate import climb
from sommerpy.optimize.likelihood import Likelihood, Point
from sommerpy.optimize.outcome import Estimate
from sommerpy.optimize.starts import default_start
from sommerpy.relationship.base import Independent, Relationship
from sommerpy.relationship.implicit import as_covariance
from sommerpy.results.sketched import SketchResults

RESERVED = {"residual", "h2", "iteration", "change"}
SCALE_PRODUCTS = 200  # for the mean diagonal of a G that has no entries to read


def reml_sketch(
    y: ArrayLike,
    G: Any,
    X: ArrayLike | None = None,
    rank: int = 100,
    m: int = 40,
    approx: str = "auto",
    estimator: str = "xtrace",
    start: ArrayLike | None = None,
    tol: float = 1e-4,
    maxit: int = 50,
    cg_tol: float = 1e-6,
    *,
    seed: int | np.random.Generator = 1,
) -> SketchResults:
    """Average-information REML from products with G alone. V is never formed or factorised.

    Parameters
    ----------
    y : array
    G : matrix, lazy matrix, LinearOperator or function
        The covariance itself, with one row for each record, in the order of `y`. A list or a dict of them fits
        one variance for each.
    X : matrix, optional
        The fixed effects, of full column rank. The default is an intercept.
    rank : int
        The rank of the preconditioner. It changes the speed, not the answer.
    m : int
        Products for each trace, from 4 to the number of records. The Monte Carlo error falls like 1 / √m.
    approx : {"auto", "rpchol", "nystrom"}
        How the preconditioner is built. "auto" takes `rpchol` where the entries of G can be read.
    estimator : {"xtrace", "hutchinson"}
    start : sequence, optional
        Positive variances, the residual last. The default splits the least-squares residual variance.
    tol, maxit
        Stop when no variance changes by more than this fraction, or after this many iterations.
    cg_tol : float
        The relative residual of each solve.
    seed : int or Generator

    Examples
    --------
    >>> import sommerpy as sp
    >>> data = sp.sim_genomic(n=300, p=600)
    >>> fit = reml_sketch(data.y, sp.grm_matrix(data.M))
    >>> bool(abs(fit.h2 - reml_exact(data.y, data.G).h2) < 3 * fit.mc_error["h2"])
    True
    """
    choice("approx", approx, ("auto", "rpchol", "nystrom"))
    choice("estimator", estimator, ("xtrace", "hutchinson"))
    seed = whole_number("seed", seed.integers(2**32) if isinstance(seed, np.random.Generator) else seed, least=0)
    control = replace(_control(tol, maxit), solve=Solve(tol=fraction("cg_tol", cg_tol)), execution=Execution(seed=seed))
    model = ArrayModel(y, G, X)
    n = len(model.problem.y)
    if approx == "auto":
        approx = "rpchol" if all(term.relationship.has_entries for term in model.problem.random) else "nystrom"
    rank = min(whole_number("rank", rank), n)
    m = whole_number("m", m, least=4, most=n)
    engine = Sketch(model.problem, True, control, rank, m, approx, estimator)
    fit = model.fit(engine, start, seed)
    return replace(
        fit,
        approx=approx,
        estimator=estimator,
        rank=max(F.shape[1] for F in engine.factors),
        m=m - m % 2 if estimator == "xtrace" else m,
        seed=seed,
    )


def reml_exact(
    y: ArrayLike,
    G: Any,
    X: ArrayLike | None = None,
    start: ArrayLike | None = None,
    tol: float = 1e-8,
    maxit: int = 100,
) -> SketchResults:
    """The model of `reml_sketch`, with its arguments, by a dense factorisation and exact traces.

    Examples
    --------
    >>> herds = np.kron(np.eye(3), np.ones((2, 2)))
    >>> reml_exact([1.0, 3.0, 5.0, 7.0, 9.0, 11.0], herds).sigma2.round(6).to_dict()
    {'genetic': 15.0, 'residual': 2.0}
    """
    model = ArrayModel(y, G, X)
    engine = Direct(model.problem, True, _control(tol, maxit))
    require_memory(engine.least_cost().bytes + 16.0 * len(model.problem.y) ** 2, "reml_exact", "Use reml_sketch.")
    for term in model.problem.random:
        _require_semidefinite(term)
    return model.fit(engine, start)


def _require_semidefinite(term: Term) -> None:
    G = term.relationship.block(np.arange(term.shape[1]))
    try:
        linalg.cholesky(G + np.diag(np.full(len(G), 1e-5 * linalg.norm(G))), overwrite_a=True)
    except linalg.LinAlgError:
        raise ValueError(f"{term.label} is not positive semidefinite: it has a negative eigenvalue.") from None


def _control(tol: float, maxit: int) -> Control:
    """Only the relative change of the variances ends the iteration."""
    limit = whole_number("maxit", maxit)
    return Control(convergence=Convergence(maxIters=limit, likelihoodTol=0.0, parameterTol=fraction("tol", tol)))


class TracedLikelihood(Likelihood):
    """Keeps the traces and their errors at each θ, for the history."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.traces: dict[bytes, tuple[Array, Array]] = {}

    def at(self, theta: Array, to_beat: float = -np.inf) -> Point:
        point = super().at(theta, to_beat)
        self.traces[theta.tobytes()] = point.traces, np.sqrt(point.evaluation.trace_covariance().diagonal())
        return point


class ArrayModel:
    """The checked inputs as a problem. Its fixed effects are orthonormal, X = QR, so that offsets cost no digits."""

    def __init__(self, y: ArrayLike, G: Any, X: ArrayLike | None) -> None:
        response = _numbers(y, "y")
        if response.ndim == 0 or response.size != len(response):
            raise ValueError(f"y must be a vector, not of shape {response.shape}.")
        n = len(response)
        kernels = _named_kernels(G)
        self.names = [*kernels, "residual"]
        self.effect_names = getattr(X, "columns", None)
        Q, self.R = _orthonormal(np.ones((n, 1)) if X is None else _numbers(X, "X"), n)
        labels = ["G" if len(kernels) == 1 else f"G[{name!r}]" for name in kernels]
        known = [as_covariance(kernel, n, label) for kernel, label in zip(kernels.values(), labels)]
        self.index = y.index if isinstance(y, pd.Series | pd.DataFrame) else known[0].labels
        _require_one_order(self.index, {label: A.labels for label, A in zip(labels, known)})
        identity = sparse.eye_array(n, format="csr")
        scale = Structure((Scale.create(),))
        random = tuple(Term(label, identity, scale, A) for label, A in zip(labels, known))
        residual = Term("the residual", identity, scale, Independent(pd.RangeIndex(n)))
        self.problem = Problem(response.ravel(), sparse.csr_array(Q), random, (residual,))

    def fit(self, engine: Engine, start: ArrayLike | None, seed: int | None = None) -> SketchResults:
        """Without a `seed`, nothing is left to chance."""
        theta = default_start(self.problem).theta if start is None else _numbers(start, "start")
        if theta.shape != (len(self.names),) or not (theta > 0).all():
            raise ValueError(f"start must hold a positive variance for each of {few(self.names)}.")
        likelihood = TracedLikelihood(engine)
        # Both routes bring the score to zero, so that they differ in their traces alone.
        estimate = climb(likelihood, Plan.requested(engine), theta, line_search=False)
        fit = self._results(estimate, self._history(estimate, likelihood), seed)
        if estimate.solves is not None and estimate.solves.unconverged:
            message = f"{estimate.solves.unconverged} solves stopped short of cg_tol at their step limit. Raise rank."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        if estimate.ascent is not None and estimate.ascent.stop != "converged":
            message = f"No convergence after {fit.iterations} iterations. Raise maxit, or resume with start=fit.sigma2."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return fit

    def _history(self, estimate: Estimate, likelihood: TracedLikelihood) -> pd.DataFrame:
        suffixes = [""] if len(self.names) == 2 else [f"_{name}" for name in self.names[:-1]]
        rows = []
        for iteration, (before, theta) in enumerate(pairwise(row["theta"] for row in estimate.history), start=1):
            row = {"iteration": iteration, **dict(zip(self.names, theta))}
            for suffix, trace, error in zip(suffixes, *likelihood.traces[theta.tobytes()]):
                row |= {f"trace_PG{suffix}": trace, f"trace_se{suffix}": error}
            change = np.abs(theta - before) / np.maximum(np.maximum(before, theta), 1e-300)
            rows.append(row | {"change": change.max()})
        return pd.DataFrame(rows)

    def _results(self, estimate: Estimate, history: pd.DataFrame, seed: int | None) -> SketchResults:
        theta = estimate.theta
        uncertainty = estimate.uncertainty
        scales, scale_errors = np.transpose([_scale(term.relationship, seed) for term in self.problem.terms])
        total = scales @ theta  # the variance of a record
        h2 = scales[:-1] @ theta[:-1] / total
        is_genetic = np.arange(len(theta)) < len(theta) - 1
        slopes = (is_genetic - h2) / total  # of h2, in each term's part of the total
        J = np.vstack([np.eye(len(theta)), slopes * scales])
        pinned = uncertainty.status == "boundary"
        undefined = np.r_[pinned, pinned[-1] or pinned[:-1].all()]

        def errors(covariance: Array | float) -> pd.Series:
            variances = np.maximum((J * np.dot(J, covariance)).sum(axis=1), 0.0)
            return pd.Series(np.where(undefined, np.nan, np.sqrt(variances)), [*self.names, "h2"])

        mc_error = errors(uncertainty.monte_carlo)
        mc_error["h2"] = np.hypot(mc_error["h2"], linalg.norm(slopes * theta * scale_errors))
        inverse = linalg.inv(self.R)
        beta_cov = inverse @ estimate.point.evaluation.fixed_covariance(inverse.T)
        blups = pd.DataFrame(dict(zip(self.names[:-1], estimate.effects)), self.index)
        return SketchResults(
            sigma2=pd.Series(theta, self.names),
            h2=float(h2),
            se=errors(uncertainty.covariance),
            mc_error=mc_error,
            boundary=tuple(compress(self.names, pinned)),
            beta=pd.Series(inverse @ estimate.beta, self.effect_names),
            beta_se=pd.Series(np.sqrt(beta_cov.diagonal()), self.effect_names),
            beta_cov=pd.DataFrame((beta_cov + beta_cov.T) / 2, self.effect_names, self.effect_names),
            blups=blups if blups.shape[1] > 1 else blups.iloc[:, 0],
            converged=estimate.converged,
            iterations=len(history),
            history=history,
            n=len(blups),
            solves=0 if estimate.solves is None else estimate.solves.solves,
            cg_iterations=0 if estimate.solves is None else estimate.solves.iterations,
        )


def _scale(G: Relationship, seed: int | None) -> tuple[float, float]:
    """The variance of a record for each unit of σ², and its Monte Carlo error where only products can tell it."""
    if seed is None or G.has_entries or G.size <= SCALE_PRODUCTS:
        return G.record_scale(np.arange(G.size)), 0.0
    trace = trace_est(G, SCALE_PRODUCTS, seed=seed)
    return trace.estimate / G.size, trace.std_error / G.size


def _numbers(values: Any, name: str) -> Array:
    try:
        array = np.array(dense(values), dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numeric, with nothing missing.") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has {np.sum(~np.isfinite(array))} missing or infinite values. Drop those records.")
    return array


def _named_kernels(G: Any) -> dict[str, Any]:
    if isinstance(G, Mapping):
        if not G or RESERVED & set(G):
            raise ValueError(f"G must hold at least one kernel, and none named {few(sorted(RESERVED))}.")
        return dict(G)
    if isinstance(G, list | tuple) and G and not isinstance(G[0], list | tuple | Real) and np.ndim(G[0]) != 1:
        return {f"genetic{k + 1}": kernel for k, kernel in enumerate(G)} if len(G) > 1 else {"genetic": G[0]}
    return {"genetic": G}


def _orthonormal(X: Array, n: int) -> tuple[Array, Array]:
    X = X[:, None] if X.ndim == 1 else X
    if X.ndim != 2 or len(X) != n or X.shape[1] >= n:
        raise ValueError(f"X must have one row for each of the {n} records, and fewer columns, not shape {X.shape}.")
    Q, R = np.linalg.qr(X)
    if (aliased := np.abs(R.diagonal()) <= 1e-10 * linalg.norm(X, axis=0)).any():
        raise ValueError(f"X is not of full column rank: column {np.argmax(aliased)} repeats earlier ones. Drop it.")
    return Q, R


def _require_one_order(index: pd.Index, labels: dict[str, pd.Index]) -> None:
    """Rows are matched by position, so the same names in another order are almost surely a mistake."""
    for name, own in labels.items():
        named = not isinstance(own, pd.RangeIndex) and not isinstance(index, pd.RangeIndex)
        if named and not own.equals(index) and own.isin(index).all():
            raise ValueError(f"{name} has the labels of the records in another order. Put them in one order.")
