"""The results of `reml_sketch` and `reml_exact`, as text and as a plot."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class SketchResults:
    """A fit of y = Xβ + g + e.

    Attributes
    ----------
    sigma2 : Series
        The `genetic` variance, or one for each kernel, then the `residual`.
    h2 : float
        The share of a record's variance that is not residual. G counts with its mean diagonal, a pedigree as one.
    se, mc_error : Series
        For each variance and for `h2`: the standard error, and the Monte Carlo error, which it does not include.
    boundary : tuple of str
        The variances whose estimate is zero. They have no standard error.
    beta, beta_se : Series
        The fixed effects and their standard errors. `beta_cov` is their covariance.
    blups : Series
        The predictions of g. For several kernels, a frame with a column for each.
    history : DataFrame
        After each iteration: the variances, tr(PG) with its error, and the largest relative `change`.
    rank, m : int
        The rank that the preconditioner reached, and the products for each trace.
    solves, cg_iterations : int
        The linear systems solved, and their conjugate-gradient steps in all.
    """

    sigma2: pd.Series
    h2: float
    se: pd.Series
    mc_error: pd.Series
    boundary: tuple[str, ...]
    beta: pd.Series
    beta_se: pd.Series
    beta_cov: pd.DataFrame
    blups: pd.Series | pd.DataFrame
    converged: bool
    iterations: int
    history: pd.DataFrame
    n: int
    approx: str = "exact"
    estimator: str = "exact"
    rank: int = 0
    m: int = 0
    solves: int = 0
    cg_iterations: int = 0
    seed: int | None = None

    def __repr__(self) -> str:
        exact = self.approx == "exact"
        method = f"{self.approx} of rank {self.rank}, {self.estimator} with {self.m} products, seed {self.seed}"
        state = "converged in" if self.converged else "NOT converged after"
        table = pd.DataFrame(
            {"estimate": self.sigma2.to_dict() | {"h2": self.h2}, "std_error": self.se, "mc_error": self.mc_error}
        )
        lines = [
            f"REML on {self.n:,} records, {state} {self.iterations} iterations ({'exact' if exact else method})",
            table.drop(columns=["mc_error"] if exact else []).to_string(float_format="{:.4g}".format, na_rep=""),
        ]
        if self.boundary:
            lines.append(f"On the boundary: {', '.join(map(str, self.boundary))}")
        if self.solves:
            lines.append(f"Linear systems solved: {self.solves} (mean {self.cg_iterations / self.solves:.1f} steps)")
        return "\n".join(lines)

    def plot(self, figure: Figure | None = None) -> Figure:
        """The variances by iteration, on a new figure or on an empty one of yours."""
        from sommerpy.plots.canvas import canvas

        figure, (axes,) = canvas(figure, (5.5, 3.8))
        axes.set(xlabel="Iteration", ylabel="Variance")
        axes.locator_params(axis="x", integer=True)
        for name in self.sigma2.index:
            axes.plot(self.history["iteration"], self.history[name], marker="o", label=str(name))
        axes.legend(frameon=False)
        return figure
