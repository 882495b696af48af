"""A fit as its inputs and its estimates. Loading binds the formulas to the data again, and estimates nothing."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from sommerpy.arrays import Array
from sommerpy.control import as_control
from sommerpy.design.build import Design, build_design
from sommerpy.design.problem import Problem
from sommerpy.design.scope import naming
from sommerpy.generalised import GeneralisedResults
from sommerpy.messages import ModelWarning, few
from sommerpy.model import MixedModel
from sommerpy.optimize.estimate import Estimate
from sommerpy.optimize.pql import Linearisation
from sommerpy.optimize.uncertainty import Uncertainty
from sommerpy.relationship.base import Relationship
from sommerpy.results import MixedModelResults
from sommerpy.saving import archive
from sommerpy.saving.archive import Refusal
from sommerpy.saving.formulas import require_harmless
from sommerpy.saving.known import build_family, family_parts
from sommerpy.saving.values import Reader, Writer

MAX_BYTES = 2**33
# These names are the format. If an attribute is renamed, its old name stays here.
ESTIMATES = ("reml", "theta", "llf", "beta", "effects", "converged", "sizes", "dimension", "history", "diagnostics")
UNCERTAINTY = ("status", "covariance", "directions", "monte_carlo")
PASSES = ("response", "weights", "passes", "settled")

Record = dict[str, Any]


def save(fit: MixedModelResults, path: str | PathLike[str]) -> None:
    callbacks = {
        name: value
        for name, value in fit.design.context.items()
        if callable(value) and not isinstance(value, Relationship)
    }
    writer = Writer()
    with naming("This fit cannot be saved"):
        record = _record(fit, list(callbacks))
        content = {name: writer.encode(value) for name, value in record.items()}
        _restore(record, callbacks)  # better refused now than when the fit is gone
    archive.write(Path(path), {"known": writer.matrices, "fit": content}, writer.arrays)


def load(
    path: str | PathLike[str], context: Mapping[str, Any] | None = None, max_bytes: float = MAX_BYTES
) -> MixedModelResults:
    """Open a fit that `fit.save` wrote. Nothing is estimated again, and no code in the file is run.

    Parameters
    ----------
    path : str or path
    context : mapping, optional
        Your own functions that the formulas call, under the same names. The file may call any that you pass.
    max_bytes : int, default 8 GB
        A file that would inflate past this is refused.

    Examples
    --------
    >>> import tempfile
    >>> import sommerpy as sp
    >>> fit = sp.mmes("yield ~ nitrogen", random="~ block", data=sp.datasets.load("oats"))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fit.save(f"{folder}/oats.fit")
    ...     sp.load(f"{folder}/oats.fit").varcomp.equals(fit.varcomp)
    True
    """
    document, arrays = archive.read(path := Path(path), max_bytes)
    with archive.suspecting(path):
        reader = Reader(arrays, document["known"])
        return _restore({name: reader.decode(value) for name, value in document["fit"].items()}, context or {})


def _record(fit: MixedModelResults, callbacks: list[str]) -> Record:
    design, estimate, pql = fit.design, fit.estimate, None
    if isinstance(fit, GeneralisedResults):
        pql = _attributes(fit.linearisation, PASSES) | {"family": family_parts(fit.family)}
    return {
        "data": design.data,
        "arguments": dict(design.arguments),
        "context": {name: value for name, value in design.context.items() if name not in callbacks},
        "callbacks": callbacks,
        "family": family_parts(fit.model.family),
        "control": asdict(estimate.control),
        "estimates": _attributes(estimate, ESTIMATES),
        "uncertainty": _attributes(estimate.uncertainty, UNCERTAINTY),
        "pql": pql,
        "warnings": list(fit.warnings),
        "names": _names(design, estimate.problem),
        "checks": _checks(design, estimate),
    }


def _attributes(source: Any, names: tuple[str, ...]) -> Record:
    return {name: getattr(source, name) for name in names}


def _restore(record: Record, given: Mapping[str, Any]) -> MixedModelResults:
    design, pql = _design(record, given), record["pql"]
    model = MixedModel(design, build_family(record["family"]))
    problem = design.problem() if pql is None else design.problem(y=pql["response"], weights=pql["weights"])
    for what, names in _names(design, problem).items():
        if names != record["names"][what]:
            raise _mismatch(what, record)
    estimate = Estimate(
        problem=problem,
        control=as_control(record["control"]),
        uncertainty=Uncertainty(**{name: record["uncertainty"][name] for name in UNCERTAINTY}),
        **{name: record["estimates"][name] for name in ESTIMATES},
    )
    for what, values in _checks(design, estimate).items():
        saved = record["checks"][what]
        if values.shape != saved.shape or not np.allclose(values, saved, 1e-9, 1e-9 * np.abs(saved).max(initial=0)):
            raise _mismatch(what, record)
    if pql is None:
        fit = MixedModelResults(model, estimate)
    else:
        passes = Linearisation(build_family(pql["family"]), **{name: pql[name] for name in PASSES})
        fit = GeneralisedResults(model, estimate, (), passes)
    fit.warnings = tuple(record["warnings"])
    return fit


def _design(record: Record, given: Mapping[str, Any]) -> Design:
    if absent := [name for name in record["callbacks"] if not callable(given.get(name))]:
        raise Refusal(
            f"The formulas call {few(absent)}, and a file holds no functions. Pass the same again, as in "
            f"load(path, context={{{absent[0]!r}: ...}})."
        )
    context = record["context"] | {name: given[name] for name in record["callbacks"]}
    require_harmless(record["arguments"]["fixed"], record["data"], context)
    with warnings.catch_warnings(action="ignore", category=ModelWarning):  # they were given at the fit
        return build_design(data=record["data"], context=context, **record["arguments"])


def _names(design: Design, problem: Problem) -> dict[str, list[Any]]:
    """What the entries of θ and β stand for."""
    parameters = [
        [position, parameter.name]
        for position, term in enumerate(problem.terms)
        for parameter in term.structure.parameters
    ]
    return {"covariance parameters": parameters, "fixed effects": list(design.fixed.names)}


def _checks(design: Design, estimate: Estimate) -> dict[str, Array]:
    """Numbers that would change if a function, or the meaning of an estimate, had."""
    checks = {"response": design.response.values, "fixed predictions": design.fixed.X @ estimate.beta}
    for position, (term, u) in enumerate(zip(design.random, estimate.effects)):
        checks[f"predictions of term {position}"] = term.Z @ u
    for position, sigma in enumerate(estimate.problem.covariances(estimate.theta)):
        checks[f"covariance of term {position}"] = sigma.apply(np.linspace(1, 2, np.prod(sigma.sizes))[:, None])
    return checks


def _mismatch(what: str, record: Record) -> Refusal:
    advice = (
        f"Pass the same {few(record['callbacks'])} as when it was fitted." if record["callbacks"] else "Fit it again."
    )
    return Refusal(f"Built again from its inputs, the model does not give the same {what}. {advice}")
