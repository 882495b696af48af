"""Arguments as they are pasted from sommer, ASReml-R, lme4 or statsmodels, and what each is here."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import asdict
from difflib import get_close_matches

from sommerpy.control import Control

ITERATIONS = 'Write control={"convergence": {"maxIters": 50}}.'
IN_THE_TERM = "Starts and constraints go in the term, as in vsm(ism(id), sigma2=2, fixedSigma2=True)."
NOT_NEEDED = "It is not needed, so leave it out."

EQUIVALENTS = {
    "henderson": 'The cheapest exact route is chosen for you. To force one, write control={"formulation": "henderson"} '
    'or control={"formulation": "direct"}.',
    "method": "Write reml=False for maximum likelihood. The algorithm is average information; for EM, write "
    'control={"update": {"blendWeight": 1}}.',
    "residual": 'Write rcov=, as in rcov="~ vsm(dsm(env), ism(units))".',
    "contrasts": "Write them in the formula, as in C(variety, contr.sum).",
    **dict.fromkeys(["niters", "iters", "maxit", "maxiter", "maxiters"], ITERATIONS),
    **dict.fromkeys(["verbose", "trace"], 'Write control={"diagnostics": {"verbose": True}}.'),
    **dict.fromkeys(["tolparconvll", "tolpar"], 'Write control={"convergence": {"likelihoodTol": 1e-6}}.'),
    "tolparconvnorm": 'Write control={"convergence": {"parameterTol": 1e-5}}.',
    "tolparinv": 'Write control={"execution": {"inverseTol": 1e-6}}.',
    "emweight": 'Write control={"update": {"blendWeight": 0.5}}.',
    "solver": 'Write control={"solve": {"method": "ldlt"}}, or "cholmod" or "pcg".',
    **dict.fromkeys(["getpev", "computeci"], "Leave it out: fit.pev and fit.Ci are computed on first use."),
    "returnparam": "MixedModel.from_formula builds the model without fitting it, and has vcParams.",
    **dict.fromkeys(["init", "constraints", "startvalues"], IN_THE_TERM),
    **dict.fromkeys(["gparam", "rparam"], "Write start=fit to start from an earlier fit."),
    "naaction": 'Write naMethodY=, naMethodX=, naMethodRandom= or naMethodR=, as in naMethodX="fail".',
    "subset": "Pass those rows as data=.",
    "sparse": "Put those terms in the fixed formula, whose design is always sparse.",
    "formula": "The first argument is the fixed formula, and is called fixed=.",
    "gu": 'It belongs in the term, as in random="~ vsm(ism(id), Gu=A)".',
    **dict.fromkeys(
        ["groups", "reformula", "vcformula"], 'Write random=, as in random="~ vsm(usm(cbind(1, x)), ism(id))".'
    ),
    **dict.fromkeys(["datewarning", "workspace", "pworkspace", "reshapeoutput", "aising"], NOT_NEEDED),
}


def require_known(who: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"{who} has no argument {name!r}. {_advice(name, known)}")


def _advice(name: str, known: Collection[str]) -> str:
    plain = name.lower().replace(".", "").replace("_", "")
    if plain in EQUIVALENTS:
        return EQUIVALENTS[plain]
    for group, value in asdict(Control()).items():
        settings = value if isinstance(value, dict) else {}
        if plain == group.lower():
            return f'Write control={{"{group}": ...}}.'
        for setting in settings:
            if plain == setting.lower():
                return f'Write control={{"{group}": {{"{setting}": ...}}}}.'
    # A looser match would offer an argument that means something else.
    spellings = {choice.lower(): choice for choice in known}
    if nearest := get_close_matches(plain, spellings, n=1, cutoff=0.75):
        return f"Did you mean {spellings[nearest[0]]!r}?"
    return "Settings of the engine and the optimizer go in control=."
