"""Association of single markers. With x a marker's column over the records, P from the model without it, and
ν = n − p − 1,

    b = x'Py / x'Px,      s² = (y'Py − b² x'Px) / ν,      se² = s² / x'Px,      b²/se² ~ F(1, ν).

In a single step, individuals without genotypes have those that the pedigree expects, A.₂A₂₂⁻¹M. Then b/se is the
statistic of Aguilar and others (2019), but for s.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse, special
from scipy.sparse.linalg import LinearOperator, eigsh

from sommerpy.base.arrays import Array, Sparse, unit_columns
from sommerpy.base.checks import whole_number
from sommerpy.base.labels import locate, require_levels
from sommerpy.base.messages import ConvergenceWarning, few
from sommerpy.base.progress import fitting, tick
from sommerpy.breeding.common import along, require_fit, threads
from sommerpy.breeding.markers import by_marker, genomic_term, require_marker_solves
from sommerpy.breeding.parallel import Failure, run_all
from sommerpy.control import Control
from sommerpy.design.aliasing import find_aliasing
from sommerpy.design.groups import written_out
from sommerpy.design.problem import Problem, Term
from sommerpy.genotypes.reading import as_table
from sommerpy.inference.terms import TermKey
from sommerpy.linalg.operators import Product, column_dots
from sommerpy.optimize.estimate import estimate, evaluate
from sommerpy.optimize.outcome import Estimate
from sommerpy.relationship.genomic import Genomic
from sommerpy.relationship.markers import A_mat
from sommerpy.relationship.single_step import SingleStep
from sommerpy.results.mixed import MixedModelResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Association:
    """The result of `gwas`.

    Attributes
    ----------
    table : DataFrame
        By marker: the counted allele's `frequency` among the individuals with a record, the `effect` of one copy, its
        `std_error`, `F`, `p`, and the `score` −log₁₀ p. A marker that was not tested is NaN.
    df : int
        The denominator degrees of freedom.
    """

    table: pd.DataFrame
    df: int

    def __repr__(self) -> str:
        return f"<tests of {self.table['p'].count():,} markers, inflation {self.inflation:.2f}>"

    @property
    def inflation(self) -> float:
        """The genomic inflation factor λ: the median statistic over its value when no marker has an effect."""
        return float(self.table["F"].median() / special.fdtri(1, self.df, 0.5))

    def manhattan(
        self, positions: pd.DataFrame | None = None, alpha: float = 0.05, figure: Figure | None = None
    ) -> Figure:
        """Scores along the genome, with Bonferroni's threshold at level `alpha`.

        `positions` has the columns `chromosome` and `position`, and marker names in its index. Without it, markers
        are drawn in the order of the table. `figure` is an empty one to draw on.
        """
        from sommerpy.plots import association as plots

        return plots.manhattan(self.table["score"].dropna(), positions, alpha, figure)

    def qq(self, figure: Figure | None = None) -> Figure:
        """Scores against those of uniform p-values, with a pointwise 95% band for independent markers."""
        from sommerpy.plots import association as plots

        return plots.qq(self.table["score"].dropna(), self.inflation, figure)


def gwas(
    fit: MixedModelResults,
    markers: Any = None,
    term: TermKey | None = None,
    *,
    coordinate: Any = None,
    min_MAF: float = 0.05,
    n_PC: int = 0,
    P3D: bool = True,
    n_jobs: int | None = None,
) -> Association:
    """Test each marker as one more fixed effect of the fitted model.

    Parameters
    ----------
    fit : MixedModelResults
    markers : DataFrame, PLINK file, or the result of `A_mat` or `grm_matrix`, optional
        By default those of the term's `Gu`. Every level that has a record needs a row, or in a single step every
        genotyped one. The others then have the genotypes that the pedigree expects.
    term : str or int, optional
        The random term whose levels are the genotyped individuals. By default the only one with a `Gu`.
    coordinate : label or list of labels, optional
        For a term over traits or environments, those in which the marker has its one effect.
    min_MAF : float
        Markers are tested if their minor allele frequency exceeds this, among the individuals with a record.
    n_PC : int
        How many leading eigenvectors of the term's `Gu` to add to the fixed effects. Variances are estimated again.
    P3D : bool
        False estimates the variances again with each marker.
    n_jobs : int, optional
        The number of processes for that, as in joblib.

    Returns
    -------
    Association
        It has `table`, `inflation`, `manhattan()` and `qq()`.

    Examples
    --------
    >>> import sommerpy as sp
    >>> G, trial = sp.A_mat(sp.datasets.load("simulated_markers")), sp.datasets.load("simulated_met")
    >>> fit = sp.mmes("yield ~ env", random="~ vsm(ism(id), Gu=G)", data=trial, context={"G": G})
    >>> sp.gwas(fit).table.columns.tolist()
    ['frequency', 'effect', 'std_error', 'F', 'p', 'score']
    """
    require_fit(fit, "gwas", gaussian=True)
    if markers is not None and not isinstance(markers, Genomic):
        markers = A_mat(as_table(markers, "gwas"))  # of every chromosome: a marker with no place in G can be tested
    position, genomic = genomic_term(fit, markers, term, "gwas")
    chosen = fit.estimate.problem.random[position]
    by_level = along(chosen, _direction(chosen, coordinate))
    design, spread, recorded = _among_the_recorded(chosen, by_level, genomic)
    common = recorded.genotypes.common(min_MAF, "gwas")
    require_marker_solves(fit, chosen, common.sum(), "gwas")
    null = fit.estimate if n_PC == 0 else _with_components(fit.estimate, chosen, by_level, n_PC)
    df = len(null.problem.y) - len(null.beta) - 1
    if df < 1:
        raise ValueError("gwas: the fixed effects leave no degree of freedom for a test. Use fewer.")

    tests = np.full((len(common), 2), np.nan)
    with threads(fit), fitting(null.control.shows_progress):
        for run, M in recorded.Z.slabs(max(design.shape)):
            tick(f"{run.start:,} of {len(common):,} markers")
            wanted = common[run]
            tests[run][wanted] = _tests(null, design @ spread(M.compress(wanted, axis=1)), df)
    if np.isnan(tests).all():
        raise ValueError(f"gwas: no marker is more frequent than {min_MAF:g} and varies within the fixed effects.")
    if not P3D:
        tests = _refitted_tests(null, design, spread, recorded, ~np.isnan(tests[:, 0]), n_jobs)
    return Association(_table(genomic, recorded.genotypes.frequencies, tests, df), df)


def _direction(term: Term, coordinate: Any) -> Array:
    coordinates = term.structure.coordinates()
    if coordinate is None and len(coordinates) > 1:
        raise ValueError(
            f"gwas: {term.label} has {len(coordinates)} coordinates ({few(coordinates)}). Name one in coordinate=, or "
            "list those that share the marker's effect."
        )
    if coordinate is None:
        return np.ones(1)
    wanted = [coordinate] if np.ndim(coordinate) == 0 else list(coordinate)
    at = require_levels(wanted, coordinates, "gwas", f"the coordinates of {term.label}")
    return np.isin(np.arange(len(coordinates)), at).astype(float)


def _among_the_recorded(term: Term, by_level: Sparse, genomic: Genomic) -> tuple[Sparse, Product, Genomic]:
    """The design, what spreads markers over its columns, and those markers, centred and imputed among the individuals
    that bear on the test."""
    levels = np.unique(by_level.indices[by_level.data != 0])
    if not len(levels):
        raise ValueError(f"gwas: {term.label} has no record in that coordinate. Name another.")
    A = term.relationship
    H = A if isinstance(A, SingleStep) and (locate(A.labels[levels], genomic.labels) < 0).any() else None
    rows = require_levels(A.labels[levels if H is None else H.genotyped], genomic, term.label, "the marker table")
    genotypes = genomic.genotypes.among(np.sort(rows))
    centres = np.nan_to_num(genotypes.tally.means)
    recorded = replace(genomic, labels=genotypes.labels, genotypes=genotypes, centres=centres)
    order = np.argsort(rows)
    if H is None:
        return by_level[:, levels[order]], np.asarray, recorded
    return by_level, lambda M: H.imputed(M[np.argsort(order)]), recorded


def _with_components(null: Estimate, term: Term, by_level: Sparse, n_PC: int) -> Estimate:
    A = term.relationship
    if A.is_identity:
        raise ValueError(f"gwas: n_PC takes the eigenvectors of a Gu, and {term.label} has none.")
    operator = LinearOperator(A.shape, lambda v: A @ v, dtype=float)
    start = np.random.default_rng(0).standard_normal(A.size)
    count = whole_number("n_PC", n_PC, least=0, most=A.size - 2)
    _, vectors = eigsh(operator, count, which="LA", v0=start)
    X = sparse.hstack([written_out(null.problem.X), sparse.csr_array(by_level @ vectors)], format="csr")
    problem = replace(null.problem, X=X[:, find_aliasing(X).kept].sorted_indices())
    refit = estimate if null.dimension else evaluate
    adjusted = refit(problem, null.reml, null.control, null.theta)
    if not adjusted.converged:
        warnings.warn("gwas: the model with the principal components did not converge.", ConvergenceWarning, 3)
    return adjusted


def _tests(null: Estimate, columns: Array, df: int) -> Array:
    """b and se for each column, or NaN for one that the fixed effects span."""
    point = null.point
    y = point.likelihood.y
    xPx = point.evaluation.quadratic_forms(columns)
    # A spanned column leaves x'Px as rounding error. Only columns with a small one are worth a regression.
    lengths = column_dots(columns, columns)
    doubtful = np.flatnonzero(xPx * y.var() <= 1e-4 * lengths)
    if len(doubtful):
        left = np.square(null.problem.least_squares.residuals(columns[:, doubtful])).sum(axis=0)
        xPx[doubtful[left <= 1e-10 * lengths[doubtful]]] = np.nan
    b = point.r @ columns / xPx
    s2 = np.maximum(point.r @ y - b**2 * xPx, 0.0) / df
    return np.column_stack([b, np.sqrt(s2 / xPx)])


def _refitted_tests(
    null: Estimate, design: Sparse, spread: Product, genomic: Genomic, tested: Array, n_jobs: int | None
) -> Array:
    if not null.dimension:
        raise ValueError("gwas: P3D=False estimates the variances again, but those of this fit were given.")
    tests = np.full((len(tested), 2), np.nan)
    for run, M in genomic.Z.slabs(design.shape[1]):
        M = spread(M)
        at = np.flatnonzero(tested[run])
        tasks = [(null.problem, null.reml, null.control, null.theta, design, M[:, j]) for j in at]
        for j, outcome in zip(run.start + at, run_all(_refitted_test, tasks, n_jobs, " markers")):
            tests[j] = np.nan if isinstance(outcome, Failure) else outcome
    lost = genomic.marker_names[tested & np.isnan(tests[:, 0])]
    if len(lost):
        message = f"gwas: the fits with {len(lost):,} markers failed or did not converge, so they are NaN: {few(lost)}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return tests


def _refitted_test(
    problem: Problem, reml: bool, control: Control, theta: Array, design: Sparse, marker: Array
) -> tuple[float, float]:
    X = sparse.hstack([written_out(problem.X), sparse.csr_array(design @ marker[:, None])], format="csr")
    outcome = estimate(replace(problem, X=X), reml, control, theta)
    if not outcome.converged:
        return np.nan, np.nan
    last = unit_columns(X.shape[1], np.array([-1]))
    variance = outcome.point.evaluation.fixed_covariance(last)[-1, 0]
    return outcome.beta[-1], np.sqrt(variance)


def _table(genomic: Genomic, frequency: Array, tests: Array, df: int) -> pd.DataFrame:
    table = by_marker(genomic, np.column_stack([frequency, tests]), ["frequency", "effect", "std_error"])
    F = np.square(table["effect"] / table["std_error"]).to_numpy()
    p = special.fdtrc(1, df, F)
    score = -_log_p(p, F, df) / np.log(10)
    return table.assign(F=F, p=p, score=score)


def _log_p(p: Array, F: Array, df: int) -> Array:
    """Where p underflows, its logarithm comes from the leading term of the incomplete beta function I_z(ν/2, ½)."""
    tiny = p < 1e-300
    log_p = np.log(np.where(tiny, 1.0, p))
    z = df / (df + F[tiny])
    half = df / 2
    log_p[tiny] = half * np.log(z) - np.log1p(-z) / 2 - np.log(half) - special.betaln(half, 0.5)
    return log_p
