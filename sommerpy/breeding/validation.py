"""Cross-validation and its scores. The folds are made in `folds`, and predicted in `held_out`.

A mean that is estimated without a fold moves away from that fold's records. Its share of the predictions then differs
between folds by minus their own deviations, and regressing the mean out leaves just that: an accuracy near −1 where
nothing is known. So what a score takes out of the records must not move its predictions:

- net of X, only Zû is scored, which does not depend on Xβ;
- net of the means of groups that X lacks, such as random trials, each fold's Zû is taken about the means γ̂_k of its
  training records, and those of the whole data are put in their place: it is predicted from y − Nγ̂_k + Nγ̂, where N
  is X with the groups;
- overall, the fold's drift of the grand mean is taken back.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, indicators, members
from sommerpy.base.checks import whole_number
from sommerpy.breeding.common import require_fit, require_solves
from sommerpy.breeding.folds import Folds, Grouping, forward_folds, grouping, only_fold, own_split, partitions
from sommerpy.breeding.held_out import HeldOut, Learner, hold_out
from sommerpy.design.aliasing import find_aliasing
from sommerpy.design.groups import written_out
from sommerpy.design.table import Column
from sommerpy.linalg.least_squares import LeastSquares
from sommerpy.optimize.outcome import Estimate
from sommerpy.results.mixed import MixedModelResults

FLAT = 1e-6  # predictions with less than this share of the records' spread differ only by rounding


@dataclass(frozen=True, eq=False)
class Round:
    """One pass over a set of folds."""

    learner: Learner
    folds: Folds
    held_out: HeldOut
    n_jobs: int | None

    @classmethod
    def run(cls, learner: Learner, whole: Estimate, folds: Folds, n_jobs: int | None, refit: bool) -> Round:
        held_out = hold_out(learner, whole, folds, n_jobs, refit)
        is_predicted = ~np.isnan(held_out.predicted.random)
        return cls(learner, folds._replace(codes=np.where(is_predicted, folds.codes, -1)), held_out, n_jobs)

    def table(self) -> pd.DataFrame:
        design = self.learner.design
        error, random, _ = self.held_out.predicted
        columns = {
            "fold": self.folds.values[self.folds.codes],
            "observed": design.response.values,
            "predicted": design.response.values - error,
            "residual": error,
            "contrast": self.held_out.contrast,
            "random": random,
        }
        return pd.DataFrame(columns, design.index, copy=True)[self.folds.codes >= 0]

    @cached_property
    def scores(self) -> pd.DataFrame:
        everyone = np.zeros(len(self.learner.y), dtype=int)
        means, random = self._about_means(everyone)
        (net,) = self._net_scores(everyone, means, random)

        rows = ~self.held_out.contrast & (self.folds.codes >= 0)
        observed = self.learner.design.response.values
        error, moving_random, drift = self.held_out.predicted
        steady = observed - error - drift + (random - moving_random)
        overall = _score(observed[rows], steady[rows]) | {"rmse": _root_mean_square(error[rows])}
        return pd.DataFrame([net, overall], ["net of fixed effects", "overall"])

    def scores_by(self, groups: Column) -> pd.DataFrame:
        scores = pd.DataFrame(self._net_scores(groups.codes, *self._about_means(groups.codes)), groups.values)
        return scores.iloc[np.unique(groups.codes[self.folds.codes >= 0])]

    def _about_means(self, groups: Array) -> tuple[Sparse, Array]:
        """N, and a Zû in which no fold moves the means of these groups."""
        learner = self.learner
        N = sparse.hstack([learner.X, indicators(groups, groups.max() + 1)], format="csr")
        N = N[:, find_aliasing(N).kept].sorted_indices()
        adds_means = learner.X.shape[1] < N.shape[1] < N.shape[0]
        # A split of one's own and a step forward leave no mean moved against their records, and must not see them.
        spans_folds = not self.folds.train and (only_fold(groups, self.folds.codes) < 0).any()
        if not (adds_means and spans_folds and learner.design.random):
            return N, self.held_out.predicted.random

        within = replace(learner, X=N)
        whole = within.whole()
        between = replace(learner, y=N @ whole.beta)
        about_means = hold_out(within, whole, self.folds, self.n_jobs, thetas=self.held_out.thetas)
        # At one θ for all folds, since a fold's own would move the shrinkage of the means with its records.
        from_means = hold_out(between, between.whole(), self.folds, self.n_jobs)
        return N, about_means.predicted.random + from_means.predicted.random

    def _net_scores(self, groups: Array, N: Sparse, random: Array) -> list[dict[str, float]]:
        y = self.learner.y
        # Without a random term nothing but the fixed effects is predicted.
        scored = ~np.isnan(self.held_out.predicted.error) & bool(self.learner.design.random)
        net = np.zeros((len(y), 2))
        if scored.any():
            net[scored] = LeastSquares(N[scored]).residuals(np.column_stack([y, random])[scored])
        net[np.abs(net[:, 0]) <= 1e-12 * np.abs(y), 0] = 0.0
        return [_score(*net[rows[scored[rows]]].T) for rows in members(groups)]


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """The result of `cross_validate`.

    Attributes
    ----------
    table : DataFrame
        By record: its `fold`, the `observed` response, Xβ̂ + Zû `predicted` from the other folds, the `residual`, and
        the `random` part Zû. `contrast` marks records whose fixed level lies wholly in their fold. That level's effect
        is taken from them, so only their differences are predictions, and a record alone in such a level is NaN.
        Records that were not to be predicted are left out. Repeats follow each other, and have a column `repeat`.
    """

    table: pd.DataFrame
    _rounds: tuple[Round, ...]

    def __repr__(self) -> str:
        count = self.table["fold"].nunique()
        folds = f"{count:,} folds" if count > 1 else "one split"
        repeats = f", the mean of {len(self._rounds)} repeats" if len(self._rounds) > 1 else ""
        return f"Cross-validation in {folds}{repeats}\n{self.scores}"

    @cached_property
    def _scores(self) -> pd.DataFrame:
        return _mean([one.scores for one in self._rounds])

    @property
    def repeats(self) -> pd.DataFrame:
        """The scores of each repeat, net of the fixed effects. Their spread is that of the deal, not of the data."""
        rows = [one.scores.iloc[:1] for one in self._rounds]
        return pd.concat(rows, ignore_index=True).rename_axis("repeat")

    @property
    def scores(self) -> pd.DataFrame:
        """`accuracy`, `slope`, `rmse` and `records`, net of the fixed effects and overall, without the contrasts."""
        return self._scores.copy()

    @property
    def accuracy(self) -> float:
        """The correlation of the records and their predicted Zû, once the fixed effects are regressed out of both.

        It is zero where the other folds say nothing that tells the records apart.
        """
        return float(self._scores["accuracy"].iloc[0])

    @property
    def slope(self) -> float:
        """The regression of observed on predicted, likewise. Below one, the predictions are spread too widely."""
        return float(self._scores["slope"].iloc[0])

    def scores_by(self, by: Grouping) -> pd.DataFrame:
        """The scores within each level of `by`, which is as in `cross_validate`, net of the fixed effects."""
        groups = grouping(self._rounds[0].learner.design, by)
        return _mean([one.scores_by(groups) for one in self._rounds])


def _mean(tables: list[pd.DataFrame]) -> pd.DataFrame:
    if len(tables) == 1:
        return tables[0]
    means = pd.concat(tables).groupby(level=0, sort=False, observed=True).mean()
    return means.assign(records=means["records"].round().astype(int))


def _score(observed: Array, predicted: Array) -> dict[str, float]:
    y = pd.Series(observed)
    x = pd.Series(predicted)
    accuracy = slope = np.nan
    if y.std() > 0:
        accuracy = 0.0
        if x.std() > FLAT * y.std():
            accuracy = x.corr(y)
            slope = x.cov(y) / x.var()
    return {"accuracy": accuracy, "slope": slope, "rmse": _root_mean_square(observed - predicted), "records": len(y)}


def _root_mean_square(errors: Array) -> float:
    return float(pd.Series(errors**2).mean() ** 0.5)


def cross_validate(
    fit: MixedModelResults,
    folds: int | None = None,
    by: Grouping | None = None,
    *,
    train: Grouping | None = None,
    test: Grouping | None = None,
    forward: Grouping | None = None,
    repeats: int = 1,
    refit: bool = False,
    seed: int = 0,
    n_jobs: int | None = None,
) -> CrossValidation:
    """Predict each fold from the others, at the fitted variances and without fitting again.

    Parameters
    ----------
    fit : MixedModelResults
    folds : int, optional
        The number of random folds. By default each record, or each level of `by`, is left out in turn.
    by : str, list of str or vector, optional
        Records that leave together: the levels of a column or of a vector over the data, or the cells of several
        columns, as in ``["id", "env"]``.
    train, test : masks over the data, optional
        One split of your own. Either is by default the rest of the records.
    forward : str or vector, optional
        Predict each of its levels, such as the years, from the earlier ones.
    repeats : int
        How often to deal the random `folds`. The scores are then the means of those in `repeats`.
    refit : bool
        True estimates the variances again without each fold.
    seed : int
        For the random folds.
    n_jobs : int, optional
        The number of processes for folds that are fitted, as in joblib.

    Returns
    -------
    CrossValidation
        It has `accuracy`, `slope`, `scores`, `scores_by(column)` and `table`.

    Examples
    --------
    >>> import sommerpy as sp
    >>> fit = sp.mmes("yield ~ variety + nitrogen", random="~ block + block:variety", data=sp.datasets.load("oats"))
    >>> round(sp.cross_validate(fit).accuracy, 2)
    0.74
    """
    require_fit(fit, "cross_validate", gaussian=True)
    design = fit.design
    whole = fit.estimate
    ways = [folds is not None or by is not None, train is not None or test is not None, forward is not None]
    if sum(ways) > 1:
        raise ValueError("cross_validate: give folds and by, or train and test, or forward, but only one of these.")
    if whole_number("repeats", repeats, most=1000) > 1 and folds is None:
        raise ValueError("cross_validate: only random folds can be repeated. Give their number, as in folds=5.")
    if forward is not None:
        deals = [forward_folds(design, forward)]
    else:
        deals = [own_split(design, train, test)] if ways[1] else partitions(design, folds, by, seed, repeats)
    require_solves(fit, len(deals) * len(deals[0].values), "cross_validate")
    observed = design.response.values
    y = observed if design.offset is None else observed - design.offset
    learner = Learner(design, y, written_out(design.fixed.X), whole.theta, whole.reml, whole.control)
    rounds = [Round.run(learner, whole, deal, n_jobs, bool(refit)) for deal in deals]
    tables = [one.table() for one in rounds]
    if tables[0]["residual"].isna().all():
        raise ValueError("cross_validate: each record has a fixed effect of its own in its fold. Use other folds.")
    table = pd.concat([table.assign(repeat=k) for k, table in enumerate(tables)]) if repeats > 1 else tables[0]
    return CrossValidation(table, tuple(rounds))
