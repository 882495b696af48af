"""Optimal contributions: the shares c of the next generation's genes that maximise m'c, with c'Ac/2 within a limit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array
from sommerpy.base.checks import as_number, whole_number
from sommerpy.base.frames import as_pandas
from sommerpy.base.labels import distinct_labels, keys, locate, require_levels
from sommerpy.base.messages import few
from sommerpy.relationship.given import as_relationship

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sommerpy.breeding.frontier import Candidates

WHO = "optimal_contributions"


@dataclass(frozen=True, eq=False, repr=False)
class Contributions:
    """The result of `optimal_contributions`.

    Attributes
    ----------
    contributions : Series
        Each candidate's share of the next generation's genes, in the order of `merit`. They add up to one.
    gain : float
        The offspring's expected merit, m'c.
    coancestry : float
        c'Ac/2.
    """

    contributions: pd.Series
    gain: float
    coancestry: float
    _candidates: Candidates
    _limit: float

    def __repr__(self) -> str:
        parents = np.count_nonzero(self.contributions)
        return f"<contributions of {parents:,} parents: gain {self.gain:.4g} at coancestry {self.coancestry:.4g}>"

    def matings(self, n: int) -> pd.DataFrame:
        """The `n` matings that follow the contributions with the least inbred offspring.

        A row has `parent_1`, `parent_2` and their `coancestry`, which is the offspring's inbreeding. A pair may fill
        several rows. With sexes, `parent_1` has the one that sorts first. Without, a parent is selfed only as far as
        its contribution exceeds a half. The list keeps the limits, or warns that `n` is too small for that.
        """
        from sommerpy.breeding.matings import least_related, share_places

        uses = share_places(self._candidates, self.contributions.to_numpy(), 2 * whole_number("n", n), self._limit)
        first, second, coancestry = least_related(self._candidates, uses)
        ids = self.contributions.index
        return pd.DataFrame({"parent_1": ids[first], "parent_2": ids[second], "coancestry": coancestry})

    def frontier(self) -> pd.DataFrame:
        """The most `gain` at each `coancestry`, with its number of `parents`, from the least coancestry upwards."""
        return self._frontier.copy()

    @cached_property
    def _frontier(self) -> pd.DataFrame:
        from sommerpy.breeding.frontier import Frontier

        frontier = Frontier(self._candidates)
        prices = [*np.geomspace(5, 0.001, 22), 0.0]
        points = [frontier.top, *map(frontier.at, prices), self._candidates.point(self.contributions.to_numpy())]
        rows = [(point.coancestry, point.c @ self._candidates.merit, np.count_nonzero(point.c)) for point in points]
        table = pd.DataFrame(rows, columns=["coancestry", "gain", "parents"]).sort_values("coancestry")
        is_new = table["gain"].diff().fillna(np.inf) > 1e-7 * (np.ptp(self._candidates.merit) or 1.0)
        return table[is_new].reset_index(drop=True)

    def plot_frontier(self, figure: Figure | None = None) -> Figure:
        """Gain against coancestry, with these contributions marked. `figure` is an empty one to draw on."""
        from sommerpy.plots.frontier import frontier

        parents = int(np.count_nonzero(self.contributions))
        return frontier(self._frontier, self.coancestry, self.gain, parents, figure)


def optimal_contributions(merit: Any, Gu: Any, coancestry: float, sex: Any = None, upper: Any = None) -> Contributions:
    """The parents, and their shares of the next generation, that give the most gain within a limit on coancestry.

    Parameters
    ----------
    merit : Series, mapping, or frame
        By candidate, a BLUP or an index. More is better. A frame has one column, or is that of `selection_index`.
    Gu : a known matrix
        As in `vsm`. It may be singular, and may hold others than the candidates.
    coancestry : float
        The limit on c'Ac/2. One that cannot be met is an error that gives the lowest possible.
    sex : Series or mapping, optional
        By candidate, one of two values. Each sex gives half of the genes.
    upper : float, Series or mapping, optional
        The largest contribution of each candidate. One who is left out has no limit.

    Returns
    -------
    Contributions
        It has `contributions`, `gain`, `coancestry`, `matings(n)`, `frontier()` and `plot_frontier()`.

    Examples
    --------
    >>> import sommerpy as sp
    >>> sibs = sp.pedigree(pd.DataFrame({"id": ["a", "b", "c"], "sire": ["s", "s", "t"], "dam": ["d", "d", "e"]}))
    >>> sp.optimal_contributions({"a": 3.0, "b": 2.0, "c": 1.0}, sibs, coancestry=0.25)
    <contributions of 3 parents: gain 2.261 at coancestry 0.25>
    """
    from sommerpy.breeding.frontier import ROUNDING, Candidates, Frontier  # scipy.optimize is slow to import

    limit = as_number(coancestry)
    if np.isnan(limit):
        raise ValueError(f"{WHO}: coancestry must be a number, the limit on c'Ac/2, not {coancestry!r:.60}.")
    A = as_relationship(Gu, WHO)
    is_index_table = isinstance(merit, pd.DataFrame) and {"index", "rank"} <= set(merit.columns)
    merit = _by_candidate("merit", merit["index"] if is_index_table else merit)
    ids = merit.index
    m = pd.to_numeric(merit, errors="coerce").astype(float).to_numpy()
    if not np.isfinite(m).all():
        raise ValueError(f"{WHO}: the merit of {few(ids[~np.isfinite(m)])} is not a finite number. Leave them out.")
    levels = require_levels(ids, A, WHO, "Gu")
    sexes = _sexes(sex, ids)
    candidates = Candidates(A, levels, m, sexes, _upper_limits(upper, ids, sexes, A.labels))
    frontier = Frontier(candidates)
    best = frontier.within(limit)
    if best.coancestry > limit + ROUNDING * frontier.scale:
        lowest = np.ceil(1e6 * best.coancestry - 1e-4 * frontier.scale) / 1e6 + 0.0  # rounded up, so that it can be met
        raise ValueError(
            f"{WHO}: no contributions have a coancestry of {limit:g} or less. The lowest possible is {lowest:.6f}. "
            "Raise the limit, or add less related candidates."
        )
    contributions = pd.Series(best.c, ids, name="contribution")
    return Contributions(contributions, float(best.c @ m), best.coancestry, candidates, limit)


def _by_candidate(name: str, values: Any) -> pd.Series:
    values = pd.Series(dict(values)) if isinstance(values, Mapping) else as_pandas(values, labelled=True)
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if not isinstance(values, pd.Series) or values.empty:
        raise ValueError(f"{WHO}: {name} must hold one value for each candidate, as a Series indexed by id or a dict.")
    return values.set_axis(distinct_labels(values.index, len(values), WHO, f"ids of {name}"))


def _sexes(sex: Any, ids: pd.Index) -> Array:
    if sex is None:
        return np.ones((1, len(ids)), dtype=bool)
    sex = _by_candidate("sex", sex)
    codes, names = pd.factorize(keys(sex.iloc[require_levels(ids, sex.index, WHO, "sex")]), sort=True)
    if (codes < 0).any():
        raise ValueError(f"{WHO}: the sex of {few(ids[codes < 0])} is missing. Give it, or leave them out of merit.")
    if len(names) != 2:
        raise ValueError(f"{WHO}: sex must take two values among the candidates, but takes {few(names)}.")
    return np.array([codes == 0, codes == 1])


def _upper_limits(upper: Any, ids: pd.Index, sexes: Array, known: pd.Index) -> Array:
    share = 1 / len(sexes)
    if upper is None or np.isscalar(upper):
        limits = np.full(len(ids), share if upper is None else as_number(upper))
    else:
        upper = _by_candidate("upper", upper)
        require_levels(upper.index, known, f"{WHO}: upper", "Gu")
        given = pd.to_numeric(upper, errors="coerce").astype(float)
        limits = np.append(given, share)[locate(ids, upper.index)]
    is_share = (limits >= 0) & (limits <= 1)
    if not is_share.all():
        raise ValueError(f"{WHO}: upper must be a share from 0 to 1, and is not for {few(ids[~is_share])}.")
    total = (sexes @ limits).min()
    if total < share - 1e-12:
        whose = "the candidates" if len(sexes) == 1 else "one sex"
        raise ValueError(f"{WHO}: the upper limits of {whose} add up to {total:g}, but must reach {share:g}.")
    return limits
