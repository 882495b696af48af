"""What a summary says about a fit, in words."""

from __future__ import annotations

from sommerpy.design.build import Design
from sommerpy.messages import few
from sommerpy.optimize.estimate import Estimate
from sommerpy.relationship.base import Independent


def fit_facts(design: Design, estimate: Estimate) -> dict[str, object]:
    used, left_out = len(design.index), len(design.data) - len(design.index)
    diagnostics = estimate.diagnostics
    return {
        "Response": design.response.name,
        "Records": f"{used:,}" + f" ({left_out:,} left out)" * (left_out > 0),
        "Route": f"{diagnostics['plan']['route']} ({diagnostics['solver']})",
        "Converged": _convergence(estimate),
    }


def _convergence(estimate: Estimate) -> str:
    if "recovery" not in estimate.diagnostics:
        return "evaluated at known covariances" if estimate.converged else "NO, the solve reached its limit"
    iterations = len(estimate.history) - 1
    return f"{'yes' if estimate.converged else 'NO'}, after {iterations} iteration{'s' * (iterations != 1)}"


def fit_notes(design: Design, estimate: Estimate) -> list[str]:
    notes = [
        f"Gu of {term.label}: {term.relationship.description}."
        for term in design.random
        if not isinstance(term.relationship, Independent)
    ]
    if aliased := design.fixed.aliased:
        notes.append(f"Aliased fixed effects, left out ({len(aliased)}): {few(aliased, 10)}.")
    if "boundary" in estimate.uncertainty.status:
        notes.append("The maximum is on the boundary, where a parameter has no ordinary standard error.")
    if len(maxima := (survey := estimate.diagnostics.get("starts", {})).get("maxima", [])) > 1:
        heights = few([round(maximum["llf"], 4) for maximum in maxima])
        notes.append(f"{survey['tried']} starts found {len(maxima)} maxima ({heights}). The highest is reported.")
    return notes + _iterative_notes(estimate)


def _iterative_notes(estimate: Estimate) -> list[str]:
    if not (record := estimate.diagnostics.get("iterative")):
        return []
    if estimate.diagnostics["determinant"] == "absent":
        return [f"Solved in {record['iterations']} steps to a relative residual of {record['residual']:.1e}."]
    probes = f"{record['probes']} random probes, seed {record['seed']}"
    notes = [f"The likelihood is approximate ({probes}): compare no fits by it."]
    advice = "mc_error is the Monte Carlo error, which std_error does not include. More score.traceProbes lower it."
    return notes + [advice] * bool(estimate.dimension)


def likelihood_facts(estimate: Estimate, aic: float, bic: float) -> dict[str, object]:
    if (kind := estimate.diagnostics["determinant"]) == "absent":
        return {}
    mark = " (approximate)" * (kind == "approximate")
    return {"Log-likelihood": f"{estimate.llf:.4f}{mark}", "AIC, BIC": f"{aic:.2f}, {bic:.2f}{mark}"}


def convergence_warning(estimate: Estimate) -> str:
    if failures := estimate.diagnostics.get("iterative", {}).get("unconverged"):
        advice = "Raise solve.maxIters, or use an exact route."
        return f"{failures} solves reached their step limit short of solve.tol. {advice}"
    recovery = estimate.diagnostics["recovery"]
    cause = "reached convergence.maxIters" if recovery["stopReason"] == "maxIters" else "stalled"
    return (
        f"The fit {cause} after {len(estimate.history) - 1} iterations, about {recovery['scoreCertificate']:.2g} "
        "standard errors from a maximum. Resume it with start=fit, or try other starts with starts=5."
    )
