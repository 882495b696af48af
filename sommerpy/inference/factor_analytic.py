"""Loadings and scores of a term whose covariance is Σ = ΛΛ' + Ψ.

With U the term's BLUPs, levels in rows, the scores are

    regression   U Σ⁻¹Λ
    Bartlett     U Ψ⁻¹Λ (Λ'Ψ⁻¹Λ)⁻¹  =  U Σ⁻¹Λ (Λ'Σ⁻¹Λ)⁻¹

The forms in Σ stay finite where a specific variance is zero, and the first gives UΛ(Λ'Λ)⁻¹ when all are.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from sommerpy.base.arrays import Array
from sommerpy.base.checks import choice
from sommerpy.base.labels import label_text
from sommerpy.base.messages import few
from sommerpy.covariance.shape import has_vanished
from sommerpy.inference.components import jacobian, status_behind
from sommerpy.inference.terms import TermKey, find_term
from sommerpy.optimize.outcome import Estimate


@dataclass(frozen=True, eq=False, repr=False)
class Loadings:
    """A factor-analytic covariance, ``loadings @ loadings.T + diag(specific)``.

    Attributes
    ----------
    loadings : DataFrame
        Levels in rows, and factors F1, F2, … in columns. No column has a negative sum.
    specific : Series
        The specific variances, which are zero for `rrm`.
    sigma2 : float
        The term's scale, which is the variance of its first level.
    """

    loadings: pd.DataFrame
    specific: pd.Series
    sigma2: float

    @property
    def _variances(self) -> pd.Series:
        return (self.loadings**2).sum(axis=1) + self.specific

    @property
    def explained(self) -> pd.Series:
        """The share of each level's variance that the factors explain."""
        by_level = (self.loadings**2).sum(axis=1)
        return (by_level / self._variances).rename("explained")

    @property
    def explained_by_factor(self) -> pd.Series:
        """The share of the variance summed over levels that each factor explains."""
        by_factor = (self.loadings**2).sum()
        return (by_factor / self._variances.sum()).rename("explained")

    @property
    def table(self) -> pd.DataFrame:
        """The loadings, the specific variance and the share explained, by level."""
        return self.loadings.assign(specific=self.specific, explained=self.explained)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return str(self.table._repr_html_())


def find_factor_analytic(estimate: Estimate, term: TermKey | None) -> int:
    """The position of the term, or of the only factor-analytic one."""
    terms = estimate.problem.terms
    candidates = range(len(terms)) if term is None else find_term(estimate.problem, term)
    found = [i for i in candidates if _decomposition(estimate, i) is not None]
    if not found:
        subject = "The model has no term" if term is None else f"{terms[candidates[0]].label} is not a term"
        raise ValueError(f"{subject} whose only shaping factor is fam or rrm.")
    labels = [terms[i].label for i in found]
    if len(set(labels)) > 1:
        raise ValueError(f"{len(found)} terms have loadings ({few(labels)}). Name one.")
    if len(found) > 1:
        raise ValueError(f"{labels[0]} has loadings in {len(found)} sections. They are in varcomp.")
    return found[0]


def _decomposition(estimate: Estimate, position: int, theta: Array | None = None) -> tuple[Array, Array] | None:
    """Λ and ψ on the scale of the data, if the term has them. By default they are those at the estimates."""
    structure = estimate.problem.terms[position].structure
    if theta is None:
        theta = estimate.theta[estimate.problem.slices[position]]
    for factor, values in structure.split(theta):
        unscaled = factor.loadings(values) if factor.size == structure.size else None
        if unscaled is None:
            continue
        Lambda, psi = unscaled
        trace = np.square(Lambda).sum() + psi.sum()
        scale = structure.at(theta).diagonal().sum() / trace if trace > 0 else 0.0
        return Lambda * np.sqrt(scale), np.where(has_vanished(psi), 0.0, psi * scale)
    return None


def loadings(estimate: Estimate, position: int, variance_scale: bool, rotation: bool) -> Loadings:
    term = estimate.problem.terms[position]
    if estimate.is_unbounded(position):
        raise ValueError(f"The data do not bound the variance of {term.label}, so it has no loadings. Rank by blups.")
    decomposition = _decomposition(estimate, position)
    assert decomposition is not None
    Lambda, psi = decomposition
    sigma2 = float(Lambda[0] @ Lambda[0] + psi[0])
    if not variance_scale:
        if sigma2 <= 1e-12 * np.square(Lambda).sum():
            raise ValueError(f"{term.label}: the first level has no variance to divide by. Use varianceScale=True.")
        Lambda = Lambda / np.sqrt(sigma2)
        psi = psi / sigma2
    if rotation:
        Lambda = _on_principal_axes(Lambda)
    signs = np.where(Lambda.sum(axis=0) < 0, -1, 1)
    Lambda = Lambda * signs + 0.0  # adding zero turns −0 into 0

    levels = term.structure.coordinates()
    factors = [f"F{j + 1}" for j in range(Lambda.shape[1])]
    specific = pd.Series(psi, levels, name="specific")
    return Loadings(pd.DataFrame(Lambda, levels, factors), specific, sigma2)


def _on_principal_axes(Lambda: Array) -> Array:
    _, _, axes = linalg.svd(Lambda, full_matrices=False)
    return np.asarray(Lambda @ axes.T)


def with_rotated_loadings(estimate: Estimate, varcomp: pd.DataFrame) -> pd.DataFrame:
    """`varcomp` with the rows of `loadings` in place of its triangular ones, or itself if it has none."""
    for position, term in enumerate(estimate.problem.terms):
        if _decomposition(estimate, position) is None or estimate.is_unbounded(position):
            continue
        old = (varcomp["term"] == term.label) & varcomp["parameter"].str.match(r"[^\[]*loading\[")
        if term.section is not None:
            old &= varcomp["section"] == term.section
        # A loading that the data do not determine would spread to all the others.
        if old.any() and varcomp.loc[old, "estimate"].notna().all():
            first = old.argmax()
            rows = _loading_rows(estimate, position).assign(term=term.label, section=term.section)
            rest = varcomp[~old]
            varcomp = pd.concat([rest[:first], rows, rest[first:]], ignore_index=True)[varcomp.columns]
    return varcomp


def _loading_rows(estimate: Estimate, position: int) -> pd.DataFrame:
    """By factor and then level, with errors by the delta method."""
    shown = loadings(estimate, position, variance_scale=True, rotation=True).loadings

    def rotated(theta: Array) -> Array:
        decomposition = _decomposition(estimate, position, theta)
        assert decomposition is not None
        Lambda = _on_principal_axes(decomposition[0])
        signs = np.sign(np.sum(Lambda * shown.to_numpy(), axis=0))
        return np.asarray((Lambda * signs).T)

    own = estimate.problem.slices[position]
    J = jacobian(estimate, position, rotated)
    in_all = J @ sparse.eye_array(len(estimate.theta), format="csr")[own]
    statuses = estimate.uncertainty.status[own]
    columns = {
        "parameter": [f"loading[{label_text(level)},{factor}]" for factor in shown for level in shown.index],
        "estimate": shown.to_numpy().T.ravel(),
        "std_error": estimate.uncertainty.errors(in_all),
        "status": [status_behind(statuses[gradient != 0]) for gradient in J.toarray()],
    }
    return pd.DataFrame(columns)


def scores(blups: pd.DataFrame, parts: Loadings, method: str) -> pd.DataFrame:
    choice("method", method, ("regression", "bartlett"))
    if method == "bartlett" and not parts.specific.any():
        raise ValueError('Bartlett scores need specific variances, and this term has none. Use method="regression".')
    # On the scale of correlations, so that the rank of Σ does not depend on the units of the levels.
    deviations = np.sqrt(parts._variances.to_numpy())
    varying = deviations > 1e-12 * deviations.max()
    scale = np.divide(1, deviations, np.zeros_like(deviations), where=varying)
    Lambda = scale[:, None] * parts.loadings.to_numpy()
    Psi = np.diag(scale**2 * parts.specific.to_numpy())

    weights = linalg.pinvh(Lambda @ Lambda.T + Psi, rtol=1e-12) @ Lambda
    if method == "bartlett":
        weights = weights @ linalg.pinvh(Lambda.T @ weights, rtol=1e-12)
    values = blups.to_numpy() @ (scale[:, None] * weights)
    return pd.DataFrame(values, blups.index, parts.loadings.columns)
