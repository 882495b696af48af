"""Predicted means D[β̂; û], their error covariance DC⁻¹D', and comparisons between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from html import escape
from numbers import Real

import numpy as np
import pandas as pd
from scipy import sparse

from sommerpy.base.arrays import Array, Sparse, panels
from sommerpy.base.checks import choice, fraction
from sommerpy.base.labels import require_levels
from sommerpy.base.memory import require_memory
from sommerpy.base.messages import few
from sommerpy.design.build import Design
from sommerpy.design.fixed.matrix import NOT_ESTIMABLE
from sommerpy.inference.combination import SEPARATED, Combination
from sommerpy.inference.means.letters import compact_letters
from sommerpy.inference.satterthwaite import QuickVariances
from sommerpy.inference.small_sample import Denominators, t_pvalues, t_quantiles
from sommerpy.inference.terms import effect_labels

MOST_PAIRED = 2000
ADJUSTMENTS = {
    "none": None,
    "holm": "holm",
    "hochberg": "simes-hochberg",
    "hommel": "hommel",
    "bonferroni": "bonferroni",
    "BH": "fdr_bh",
    "BY": "fdr_by",
}
SIMULTANEOUS = ("tukey", "dunnett")
MOST_HOMMEL = 20_000  # comparisons: its cost is their square


@dataclass(frozen=True, eq=False, repr=False)
class Means:
    """What `MixedModelResults.means` returns. Everything but the estimates is computed on first use.

    Attributes
    ----------
    Dtable : DataFrame or None
        The rule by which each term entered. None for a contrast matrix.
    levels : dict
        The levels or values of the variables that classify or were given.
    nesting : dict
        For each factor that was found to be nested, the factors that it is nested in.
    """

    _design: Design
    _denominators: Denominators
    _combination: Combination
    _index: pd.Index
    _reasons: Array
    _offset: Array | float = 0.0
    _full_basis: Sparse | None = None  # over the aliased columns too
    Dtable: pd.DataFrame | None = None
    levels: Mapping[str, pd.Index] = field(default_factory=dict)
    nesting: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return "\n".join([repr(self.table), *self._notes])

    def _repr_html_(self) -> str:
        return "".join([str(self.table._repr_html_()), *(f"<p>{escape(note)}</p>" for note in self._notes)])

    @property
    def _notes(self) -> list[str]:
        return [f"{name} is nested in {' and '.join(parents)}." for name, parents in self.nesting.items()]

    @property
    def _values(self) -> Array:
        return np.asarray(self._combination.values() + self._offset)

    @cached_property
    def _df(self) -> Array:
        return self._denominators.satterthwaite.df(self._combination, self._variances)

    @cached_property
    def _variances(self) -> Array:
        return self._combination.variances()

    @cached_property
    def _covariance(self) -> Array:
        """It is finite, for the sake of the differences between infinite means."""
        return self._combination.finite.covariance()

    @property
    def _remarks(self) -> Array:
        """For each mean, None or why it has no finite estimate."""
        return np.where(pd.isna(self._reasons) & (self._combination.limits != 0), SEPARATED, self._reasons)

    @property
    def table(self) -> pd.DataFrame:
        """The `estimate` and `std_error` of each mean, and a `reason` if any is NaN or infinite."""
        columns = {"estimate": self._values, "std_error": np.sqrt(self._variances)}
        table = pd.DataFrame(columns, self._index)
        table[pd.notna(self._reasons)] = np.nan
        return table.assign(reason=self._remarks) if pd.notna(self._remarks).any() else table

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals for the means, in columns 0 and 1, on Satterthwaite's degrees of freedom."""
        table = self.table
        margin = t_quantiles(alpha, self._df) * table["std_error"]
        return pd.DataFrame({0: table["estimate"] - margin, 1: table["estimate"] + margin})

    def _labelled(self, matrix: Array) -> pd.DataFrame:
        lost = pd.notna(self._remarks)
        return pd.DataFrame(np.where(lost[:, None] | lost, np.nan, matrix), self._index, self._index)

    @property
    def vcov(self) -> pd.DataFrame:
        """The covariance DC⁻¹D' of the errors of prediction."""
        return self._labelled(self._covariance)

    @property
    def VarU(self) -> pd.DataFrame:
        """The covariance of the random part, L_u (G − C^uu) L_u'."""
        require_gaussian(self._denominators)
        return self._labelled(self._combination.blup_covariance())

    @property
    def sampling_vcov(self) -> pd.DataFrame:
        """The covariance of the means themselves over repeated experiments: L_b Φ L_b' + `VarU`."""
        return self.VarU + self._combination.fixed_part().covariance()

    @property
    def sed(self) -> pd.DataFrame:
        """Standard errors of differences. A difference can have one although its two means are not estimable."""
        variances = self._covariance.diagonal()
        errors = np.sqrt(np.maximum(variances[:, None] + variances - 2 * self._covariance, 0.0))
        if pd.notna(self._remarks).any():
            i, j = np.indices(errors.shape).reshape(2, -1)
            errors[i, j] = np.where(self._limits(i, j) == 0, errors[i, j], np.nan)
        return pd.DataFrame(errors, self._index, self._index)

    @property
    def avsed(self) -> pd.Series:
        """The mean, the least and the greatest `sed` over pairs."""
        errors = self.sed.to_numpy()
        return pd.Series(errors[np.triu_indices(len(errors), 1)]).agg(["mean", "min", "max"])

    @property
    def D(self) -> pd.DataFrame:
        """The weights on the fixed and the random effects, which `means` takes back. Unseen cells have no column."""
        combination = self._combination
        labels = effect_labels(self._design)
        require_memory(24.0 * len(combination) * len(labels), "The matrix D", "Ask for fewer levels.")
        blocks = [combination.fixed_rows()]
        for i, term in enumerate(self._design.random):
            unused = sparse.csr_array((len(combination), term.Z.shape[1]))
            blocks.append(combination.random.get(i, unused).toarray())
        D = np.hstack(blocks)
        return pd.DataFrame(np.where(pd.isna(self._reasons)[:, None], D, np.nan), self._index, labels)

    def _limits(self, i: Array, j: Array) -> Array:
        """Zero for each difference that has a finite estimate, and else ±inf or NaN."""
        sound = pd.isna(self._reasons)
        aliased = self._reasons == NOT_ESTIMABLE
        comparable = sound[i] & sound[j]
        both_aliased = aliased[i] & aliased[j]
        mix = self._combination.mix
        if self._full_basis is not None and both_aliased.any():
            comparable[both_aliased] = estimable_means(
                self._design, mix[i[both_aliased]] - mix[j[both_aliased]], self._full_basis
            )
        limits = np.where(comparable, 0.0, np.nan)
        is_infinite = self._combination.limits != 0
        doubtful = comparable & (is_infinite[i] | is_infinite[j])
        limits[doubtful] = self._combination.limits_of(mix[i[doubtful]] - mix[j[doubtful]])
        return limits

    def pairwise(self, versus: object = None, adjust: str = "none", df: float | str = "satterthwaite") -> pd.DataFrame:
        """Differences between the means, `level1` less `level2`, with two-sided tests.

        Parameters
        ----------
        versus : label, optional
            Compare the others with this row of `table`. The default is all pairs, of up to 2,000 means.
        adjust : {"none", "holm", "hochberg", "hommel", "bonferroni", "BH", "BY", "tukey", "dunnett"}
            "tukey" allows for all pairs, even beside `versus`. "dunnett" allows for the comparisons with `versus`.
        df : {"satterthwaite", "kr", "residual"} or float
            "kr" also takes `SED` from the adjusted covariance, for differences that involve no random effect.
            ``np.inf`` gives normal tests.
        """
        choice("adjust", adjust, [*ADJUSTMENTS, *SIMULTANEOUS])
        if adjust in SIMULTANEOUS:
            self._require_one_family(f'adjust="{adjust}"')
        if adjust == "dunnett" and versus is None:
            raise ValueError('adjust="dunnett" compares with one mean. Name it in pairwise(versus=), or use "tukey".')
        if adjust == "dunnett" and len(self._index) > MOST_PAIRED:
            raise ValueError(f'"dunnett" takes up to {MOST_PAIRED:,} means, not {len(self._index):,}. Use "holm".')
        if isinstance(df, str):
            choice("df", df, ["satterthwaite", "kr", "residual"])
        elif not (isinstance(df, Real) and df > 0):
            raise ValueError(f'df must be a positive number, "residual", "satterthwaite" or "kr", not {df!r}.')
        i, j = self._pairs(versus)
        variances = _variances_of_pairs(self._combination.finite, i, j)
        degrees = self._df_of_pairs(i, j, variances, df)
        if df == "kr":
            inflated = self._denominators.kr_moments(self._combination.fixed_rows()).adjusted
            variances = np.where(self._is_fixed(i, j), _of_differences(inflated, i, j), variances)
        table = self._differences(i, j, variances, degrees)
        table.insert(table.shape[1] - 1, "statistic", table["difference"] / table["SED"].where(table["SED"] > 1e-20))
        p = t_pvalues(table["statistic"].to_numpy(), table["df"].to_numpy())
        table["p_value"] = p
        adjusted = self._simultaneous(table, i, j, adjust) if adjust in SIMULTANEOUS else _adjusted(p, adjust)
        return table.assign(p_adjusted=adjusted)

    def _simultaneous(self, table: pd.DataFrame, i: Array, j: Array, adjust: str) -> Array:
        """The family is that of the comparisons that have a test."""
        from sommerpy.inference.means import simultaneous

        p = table["p_value"].to_numpy(copy=True)
        tested = ~np.isnan(p)
        if tested.sum() < 2:
            return p
        t, df = table.loc[tested, ["statistic", "df"]].to_numpy().T
        i, j = i[tested], j[tested]
        if adjust == "tukey":
            p[tested] = simultaneous.tukey(t, df, len(np.union1d(i, j)))
        else:
            C = self._compared_covariance
            with_check = C[i, j]
            p[tested] = simultaneous.dunnett(t, df, C[np.ix_(i, i)] - with_check - with_check[:, None] + C[j, j])
        return p

    @property
    def _compared_covariance(self) -> Array:
        """Of the means, on the scale of their differences."""
        return self._covariance

    def _require_one_family(self, who: str) -> None:
        """Every mean can be compared with every other."""

    def lsd(self, alpha: float = 0.05, df: float | str = "satterthwaite") -> pd.Series:
        """The mean, the least and the greatest over pairs of the least significant difference, t × `SED`.

        Each pair has its own degrees of freedom, as in `pairwise`. There is no allowance for the number of pairs.
        """
        fraction("alpha", alpha)
        pairs = self.pairwise(df=df)
        return (t_quantiles(alpha, pairs["df"].to_numpy()) * pairs["SED"]).agg(["mean", "min", "max"]).rename("lsd")

    def letters(self, alpha: float = 0.05, adjust: str = "tukey", df: float | str = "satterthwaite") -> pd.DataFrame:
        """`table` from the highest mean down, with `letters`. Two means share one unless they differ at `alpha`.

        `adjust` and `df` are those of `pairwise`, and ``adjust="none"`` gives the letters of the LSD. A mean without a
        finite estimate has none. After a to z and A to Z come a1, b1 and so on.
        """
        fraction("alpha", alpha)
        self._require_one_family("letters")
        p = self.pairwise(adjust=adjust, df=df)["p_adjusted"]
        table = self.table
        differ = np.zeros((len(table), len(table)), dtype=bool)
        differ[self._pairs(None)] = p <= alpha
        order = np.argsort(-table["estimate"].to_numpy(), kind="stable")
        shown = order[pd.isna(self._remarks)[order]]
        letters = np.full(len(table), "", dtype=object)
        letters[shown] = compact_letters(~(differ | differ.T)[np.ix_(shown, shown)])
        return table.assign(letters=letters).iloc[order]

    def _differences(self, i: Array, j: Array, variances: Array, degrees: Array) -> pd.DataFrame:
        values = self._combination.finite.values() + self._offset
        labels = self._index.to_flat_index()
        limits = self._limits(i, j)
        difference = values[i] - values[j] + limits
        sed = np.where(limits == 0, np.sqrt(variances.clip(0)), np.nan)
        columns = {"level1": labels[i], "level2": labels[j], "difference": difference, "SED": sed, "df": degrees}
        return pd.DataFrame(columns)

    def _df_of_pairs(self, i: Array, j: Array, variances: Array, df: float | str) -> Array:
        constant = self._denominators.constant(df) if isinstance(df, str) else df
        if constant is not None:
            return np.full(len(i), constant, float)
        means = self._combination.finite
        solves = means.solves if len(i) < len(means) else len(means)
        quick = QuickVariances(lambda estimate: _variances_of_pairs(replace(means, estimate=estimate), i, j), solves)
        return self._denominators.single(str(df)).df_of_differences(means, i, j, variances, quick)

    def _pairs(self, versus: object) -> tuple[Array, Array]:
        count = len(self._index)
        index = self._index
        if versus is None:
            if count > MOST_PAIRED:
                raise ValueError(
                    f"{count:,} means are too many to compare in all pairs, and the limit is {MOST_PAIRED:,}. Name one "
                    "to compare with as versus=, or choose some with levels=."
                )
            return np.triu_indices(count, 1)  # type: ignore[return-value]
        labels = list(versus) if isinstance(versus, tuple | list) else [versus]
        if len(labels) != index.nlevels:
            raise ValueError(f"versus needs one level of each of {few(index.names)}, not {versus!r}.")
        matches = np.ones(count, dtype=bool)
        for axis, label in enumerate(labels):
            codes, levels = index.get_level_values(axis).factorize()
            matches &= codes == require_levels([label], levels, "versus", "the means")[0]
        if matches.sum() != 1:
            raise ValueError(f"versus must name one of the means, but {versus!r} names {matches.sum()}.")
        return np.flatnonzero(~matches), np.full(count - 1, matches.argmax())

    def _is_fixed(self, i: Array, j: Array) -> Array:
        """Whether the random weights of two rows cancel, as seen along one direction in general position."""
        rng = np.random.default_rng(0)
        parts = [*self._combination.random.values(), *(new.weights for new in self._combination.unseen.values())]
        seen = sum((L @ rng.uniform(1, 2, L.shape[1]) for L in parts), np.zeros(len(self._index)))
        return np.asarray(np.isclose(seen[i], seen[j], rtol=1e-13, atol=0))


def _variances_of_pairs(means: Combination, i: Array, j: Array) -> Array:
    if len(np.unique(j)) != 1:
        return _of_differences(means.covariance(), i, j)
    variances = means.variances()
    return variances[i] + variances[j] - 2 * means.covariance_with(j[:1])[i, 0]


def _of_differences(C: Array, i: Array, j: Array) -> Array:
    return np.asarray(C[i, i] + C[j, j] - 2 * C[i, j])


def _adjusted(p: Array, adjust: str) -> Array:
    adjusted = p.copy()
    tested = ~np.isnan(p)
    if adjust == "hommel" and tested.sum() > MOST_HOMMEL:
        raise ValueError(f'"hommel" takes up to {MOST_HOMMEL:,} comparisons, not {tested.sum():,}. Use "hochberg".')
    if adjust != "none" and tested.any():
        from statsmodels.stats.multitest import multipletests

        adjusted[tested] = multipletests(p[tested], method=ADJUSTMENTS[adjust])[1]
    return adjusted


def require_gaussian(denominators: Denominators) -> None:
    if not denominators.gaussian:
        raise ValueError("VarU needs a Gaussian fit: with a family, the BLUPs are not linear in the records.")


def estimable_means(design: Design, mix: Sparse, full_basis: Sparse) -> Array:
    if design.fixed.restrict(full_basis)[1].all():
        return np.ones(mix.shape[0], dtype=bool)
    parts = panels(mix.shape[0], 4 * full_basis.shape[1])
    return np.concatenate([design.fixed.restrict(mix[part] @ full_basis)[1] for part in parts])
