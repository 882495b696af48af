"""Choosing how the random effects are integrated out: by expectation propagation wherever there is a likelihood."""

from __future__ import annotations

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.control import Control
from sommerpy.design.build import Design
from sommerpy.glmm.families import Censored, Observations, Ordinal, familym
from sommerpy.glmm.residual import correlated_records, generic_covariances

INTEGRATIONS = ("auto", "ep", "pql")


def choose_integration(integration: str, design: Design, records: Observations, control: Control, known: bool) -> str:
    """`known` says that the covariances are given."""
    is_correlated, is_structured = _structured_residuals(design, records)
    obstacle = _obstacle(design, records, control, is_structured)
    if integration != "pql" and obstacle is None:
        return "ep"

    # Unasked, PQL is not left to shrink the variances of 0/1 records. The other families have only their mode.
    is_binary = records.is_score.all() and design.arguments["dispersion"] == 1
    would_shrink = is_binary and (is_structured.any() or (control.stochastic and not known))
    lacks_pql = isinstance(records.given, Ordinal | Censored | familym) and (is_correlated.any() or not known)
    if integration == "pql" and lacks_pql:
        raise ValueError(
            f"With {type(records.given).__name__}, PQL gives only the posterior mode, at known covariances (covPar) "
            "and with independent residuals. Leave integration out."
        )
    if integration == "ep" or (integration == "auto" and (would_shrink or lacks_pql)):
        raise ValueError(f"Expectation propagation cannot fit this model. {obstacle}")
    return "pql"


def _obstacle(design: Design, records: Observations, control: Control, is_structured: Array) -> str | None:
    """Why EP cannot serve, and the way round."""
    if control.stochastic:
        return "It needs leverages, which pcg and sketch lack. Use an exact route, or give the covariances as covPar."
    is_one_family = not isinstance(records.given, familym)
    if is_one_family and not records.parts[0].has_dispersion and design.arguments["dispersion"] != 1:
        return "Only a dispersion of one has a likelihood. Model the extra variance with a random units term."
    if not records.has_likelihood:
        return "The family, or a W that links records, gives no likelihood. Use another family, or diagonal weights."
    if is_structured.any():
        return (
            f"rcov gives a structure to residuals that records under the {records.link_name(is_structured)} link do "
            "not have. Use the probit link for 0/1 records and scores, whose liability has them, or move that term "
            "to random."
        )
    return None


def _structured_residuals(design: Design, records: Observations) -> tuple[Array, Array]:
    """Masks of the records whose residuals are correlated, and of those whose family cannot have their residual."""
    problem = design.problem()
    covariances = generic_covariances(problem)
    is_correlated = correlated_records(design, covariances)
    is_dispersed = ~records.has_dispersion & ~np.isclose(problem.residual_variances(covariances), 1.0)
    return is_correlated, (is_correlated | is_dispersed) & ~records.is_liability
