"""What a summary says about a fit, in words."""

from __future__ import annotations

from sommerpy.base.messages import counted, few
from sommerpy.design.build import Design
from sommerpy.inference.approximate.errors import Accuracy
from sommerpy.optimize.outcome import Estimate


def fit_facts(design: Design, estimate: Estimate) -> dict[str, object]:
    used = len(design.index)
    left_out = len(design.data) - used
    return {
        "Response": design.response.name,
        "Records": f"{used:,} ({left_out:,} left out)" if left_out else f"{used:,}",
        "Route": f"{estimate.route.name} ({estimate.route.solver})",
        "Converged": _convergence(estimate),
    }


def _convergence(estimate: Estimate) -> str:
    if estimate.ascent is None:
        return "evaluated at known covariances" if estimate.converged else "NO, the solve reached its limit"
    return f"{'yes' if estimate.converged else 'NO'}, after {counted(estimate.ascent.iterations, 'iteration')}"


def fit_notes(design: Design, estimate: Estimate) -> list[str]:
    related = [term for term in design.random if not term.relationship.is_identity]
    notes = [f"Gu of {term.label}: {term.relationship.description}." for term in related]
    if aliased := design.fixed.aliased:
        notes.append(f"Aliased fixed effects, left out ({len(aliased)}): {few(aliased, 10)}.")
    if "boundary" in estimate.uncertainty.status:
        notes.append("The maximum is on the boundary or at a limit, where some parameters have no standard error.")
    ascent = estimate.ascent
    if ascent is not None and len(ascent.maxima) > 1:
        heights = few([round(maximum.llf, 4) for maximum in ascent.maxima])
        notes.append(f"{ascent.starts} starts found {len(ascent.maxima)} maxima ({heights}). The highest is reported.")
    return notes + _iterative_notes(estimate)


def _iterative_notes(estimate: Estimate) -> list[str]:
    solves = estimate.solves
    if solves is None:
        return []
    if estimate.route.determinant == "absent":
        return [f"Solved in {solves.iterations} steps to a relative residual of {solves.residual:.1e}."]
    probes = f"{solves.probes} random probes, seed {solves.seed}"
    notes = [f"The likelihood is approximate ({probes}): compare no fits by it."]
    if estimate.dimension:
        notes.append(
            "mc_error is the Monte Carlo error, which std_error does not include. More score.traceProbes lower it."
        )
    return notes


def approximation_note(subject: str, accuracy: Accuracy) -> str:
    return (
        f"The errors and reliabilities of {subject} are approximate, by {accuracy.method} ({accuracy.draws:,} draws, "
        f"seed {accuracy.seed}). Against solves for {accuracy.checked} of them, taken at random, a reliability is off "
        f"by {accuracy.mean_error:.3f} on average and {accuracy.largest_error:.3f} at most."
    )


def likelihood_facts(estimate: Estimate, aic: float, bic: float) -> dict[str, object]:
    if estimate.route.determinant == "absent":
        return {}
    mark = "" if estimate.route.is_exact else " (approximate)"
    return {"Log-likelihood": f"{estimate.llf:.4f}{mark}", "AIC, BIC": f"{aic:.2f}, {bic:.2f}{mark}"}


def convergence_warning(estimate: Estimate) -> str:
    ascent = estimate.ascent
    solves = estimate.solves
    if solves is not None and solves.unconverged:
        advice = "Raise solve.maxIters, or use an exact route."
        return f"{solves.unconverged} solves reached their step limit short of solve.tol. {advice}"
    if "unbounded" in estimate.uncertainty.status:
        return _unbounded_warning(estimate)
    if ascent is None:
        return "The family's own parameters did not reach their maximum. Check covPar, or estimate the covariances."
    cause = "reached convergence.maxIters" if ascent.stop == "maxIters" else "stalled"
    return (
        f"The fit {cause} after {ascent.iterations} iterations, about {ascent.certificate:.2g} "
        "standard errors from a maximum. Resume it with start=fit, or try other starts with starts=5."
    )


def _unbounded_warning(estimate: Estimate) -> str:
    terms = [term for position, term in enumerate(estimate.problem.terms) if estimate.is_unbounded(position)]
    return (
        f"The data do not bound the variance of {few(term.label for term in terms)}: an infinite one fits them as well "
        "as any. It has no estimate, and the effects are on no definite scale. Either its levels nearly sort the "
        "records into their classes, or too few records are related. Add records, or give the variance with covPar."
    )
