"""The first stage: the models that each trial is offered, the best of them, and its genotype means."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from copy import copy
from typing import NamedTuple

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, number_rows
from sommerpy.base.labels import coded
from sommerpy.base.messages import few
from sommerpy.breeding.common import require_fit
from sommerpy.breeding.known_errors import rows_in
from sommerpy.breeding.many import Arguments, Built, Finished, build
from sommerpy.breeding.parallel import Failure, attempt
from sommerpy.design.build import Design
from sommerpy.design.stack import TRAIT
from sommerpy.engines.base import fitted_exactly
from sommerpy.formula.terms import parse_terms
from sommerpy.formula.tree import Call, Chain, Name, Node
from sommerpy.linalg.least_squares import LeastSquares
from sommerpy.results.mixed import MixedModelResults

BETWEEN_TRAITS = f"~ vsm(usm({TRAIT}), ism(record))"
OF_VARIANCES = ("random", "rcov", "vcc", "covPar", "start")  # the arguments that a plain model goes without

Offers = dict[str, Built | Failure]  # a trial's models, by name


class TrialMeans(NamedTuple):
    values: pd.Series  # by genotype, or trait and genotype, and named after the response
    vcov: pd.DataFrame  # Ω
    choices: pd.DataFrame  # a row for each model on offer


def prepare_trials(
    trials: Mapping[Hashable, Arguments],
    first: Arguments,
    keys: list[str],
    spatial: Mapping[str, Arguments] | None,
    pool: bool,
) -> tuple[dict[Hashable, Offers | Failure], tuple[str, ...]]:
    """The models of each trial, and notes on how they differ from those asked for. `keys` label the means."""
    _check_spatial(spatial)
    has_traits = len(keys) > 1
    outlines = {name: attempt(_plain_model, arguments, has_traits) for name, arguments in trials.items()}
    built = {name: outline for name, outline in outlines.items() if not isinstance(outline, Failure)}
    replicated = {name: outline for name, outline in built.items() if _is_replicated(outline.model.design, has_traits)}
    borrowers = [name for name in built if name not in replicated and not _has_known_error(trials[name])]
    lenders = [attempt(outline.fit) for outline in replicated.values()] if pool and borrowers else []

    tasks: dict[Hashable, Offers | Failure] = {}
    notes = []
    for name, arguments in trials.items():
        outline = outlines[name]
        if isinstance(outline, Failure):
            tasks[name] = outline
            continue
        design = outline.model.design
        left_out = _constant_columns(design)
        if name not in borrowers:
            is_own = any(arguments.get(part) != first.get(part) for part in ("random", "rcov"))
            models = {"own": {}} if is_own else spatial or {"first": {}}
            tasks[name], needless = _offers(arguments, models, design, keys)
            left_out += needless
        elif not pool:
            tasks[name] = Failure("it has no replicates to show its error. To borrow that of others, use pool=True.")
        elif isinstance(error := attempt(_pooled_error, lenders, design, has_traits), Failure):
            tasks[name] = error
        else:
            tasks[name] = {"pooled": outline._replace(fitting={**outline.fitting, "covPar": [error]})}
            shown = ", ".join(f"{variance:.4g}" for variance in np.diag(np.atleast_2d(error)))
            notes.append(f"{name}: unreplicated, so its plots are independent, with the pooled error variance {shown}.")
        if left_out and not isinstance(tasks[name], Failure):
            shown = few(dict.fromkeys(left_out), 20)
            notes.append(f"{name}: left out {shown}, with only one level here, or the levels of another term.")
    return tasks, tuple(notes)


def _check_spatial(spatial: Mapping[str, Arguments] | None) -> None:
    if spatial is None:
        return
    if not isinstance(spatial, Mapping) or not all(isinstance(model, Mapping) for model in spatial.values()):
        raise ValueError("spatial must map names to models, such as {'none': {}, 'rows': {'random': '~ row'}}.")
    if others := sorted(set().union(*spatial.values()) - {"random", "rcov"}):
        raise ValueError(
            f"AIC compares spatial models that differ only in random and rcov. Put {few(others)} in first."
        )


def _plain_model(arguments: Arguments, has_traits: bool) -> Built:
    """The fixed effects alone, with independent plots."""
    plain = {name: value for name, value in arguments.items() if name not in OF_VARIANCES}
    return build(_for_one_trial(plain, has_traits))


def _for_one_trial(arguments: Arguments, has_traits: bool) -> Arguments:
    """A column of the design that the trial leaves empty is given one level, so that no plot is lost for it."""
    plots = arguments["data"]
    terms = f"{str(arguments['fixed']).partition('~')[2]} + {arguments.get('random') or 1}"
    empty = map(str, plots.columns[plots.isna().all()])
    constants = {name: 1 for name in empty if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.(])", terms)}
    arguments = {**arguments, "data": plots.assign(**constants)}
    if not has_traits:
        return arguments
    # Beside a main effect, the means of a trait are averaged over the replicates in which it was measured.
    return {**arguments, "fixed": f"{arguments['fixed']} + {TRAIT}", "rcov": arguments.get("rcov") or BETWEEN_TRAITS}


def _constant_columns(design: Design) -> list[str]:
    records = design.records
    names = [*design.fixed.factors, *design.fixed.covariates]
    return [name for name in names if name != TRAIT and records[name].nunique() == 1]


def _is_replicated(design: Design, has_traits: bool) -> bool:
    """Whether the fixed effects leave every trait a residual."""
    n, p = design.fixed.X.shape
    if n == p or not has_traits:
        return n > p
    has_residual = pd.Series(~fitted_exactly(design.fixed.X))
    return bool(has_residual.groupby(design.records[TRAIT], observed=True).any().all())


def _has_known_error(arguments: Arguments) -> bool:
    return arguments.get("covPar") is not None or "fixedSigma2" in str(arguments.get("rcov"))


def _pooled_error(lenders: list[MixedModelResults | Failure], design: Design, has_traits: bool) -> Array:
    """The residual (co)variance of the plain fits, averaged by their degrees of freedom.

    It includes their blocks and trends, which the borrower cannot take out of its own plots.
    """
    traits = design.records[TRAIT].drop_duplicates().sort_values().tolist() if has_traits else []
    errors = []
    freedoms = []
    for fit in lenders:
        if isinstance(fit, Failure) or (has_traits and not set(traits) <= set(fit.design.records[TRAIT])):
            continue
        error = fit.covariance(0)
        errors.append((error.loc[traits, traits] if len(error) > 1 else error).to_numpy())
        freedoms.append(fit.nobs - fit.design.fixed.X.shape[1])
    if not errors:
        raise ValueError("it has no replicates, and no replicated trial of the same traits can lend it an error.")
    return np.average(errors, axis=0, weights=freedoms).squeeze()


def _offers(
    arguments: Arguments, models: Mapping[str, Arguments], design: Design, keys: list[str]
) -> tuple[Offers, list[str]]:
    """A trial's models, and the random terms that it goes without. `design` is that of its plain model."""
    left_out = []
    offers: Offers = {}
    for name, model in models.items():
        formulas = filter(None, [arguments.get("random"), model.get("random")])
        terms = {term.text: term for formula in formulas for term in parse_terms(formula, "random")}
        own = _for_one_trial({**arguments, **model, "random": " + ".join(terms)}, has_traits=len(keys) > 1)
        needless = list(_needless(terms.values(), own, design, genotype=keys[-1]))
        random = " + ".join(text for text in terms if text not in needless)
        offers[name] = attempt(build, {**own, "random": random or None})
        left_out += needless
    return offers, left_out


def _needless(terms: Iterable[Node], arguments: Arguments, design: Design, genotype: str) -> Iterator[str]:
    """The random terms with one level, or with those of another design term, as `rep:block` in complete blocks."""
    plots = arguments["data"][design.used]
    earlier = [] if arguments.get("rcov") else [np.arange(len(plots))]  # the groups of the residual
    for term in terms:
        columns = list(set(_names(term)))
        if not columns or not set(columns) <= set(plots.columns):
            continue
        groups = number_rows([coded(plots[name])[0] for name in columns])
        is_plain = not isinstance(term, Call)
        repeats = is_plain and any(np.array_equal(groups, other) for other in earlier)
        if repeats or _has_one_level(term, plots) or _are_fixed(groups, design, genotype):
            yield term.text
        elif is_plain:
            earlier.append(groups)


def _has_one_level(term: Node, plots: pd.DataFrame) -> bool:
    if isinstance(term, Call) and term.function == "vsm" and term.arguments:
        term = term.arguments[-1]
    columns = list(set(_names(term)) - {TRAIT})
    return bool(columns) and len(plots[columns].dropna().drop_duplicates()) <= 1


def _are_fixed(groups: Array, design: Design, genotype: str) -> bool:
    """Whether the groups have fixed effects already. Those of the genotypes do not count: that is confounding."""
    columns = [column for term in design.fixed.terms if genotype not in term.variables for column in term.columns]
    effects = np.random.default_rng(0).normal(size=len(groups))[groups]
    return bool(columns) and np.abs(LeastSquares(design.fixed.X[:, columns]).residuals(effects)).max() < 1e-7


def _names(node: Node) -> Iterator[str]:
    if isinstance(node, Name):
        yield node.name
    elif isinstance(node, Call | Chain):
        for part in node.arguments if isinstance(node, Call) else node.operands:
            yield from _names(part)


def analyse(keys: list[str], offers: Offers) -> Finished:
    """The best fit of one trial, with its `TrialMeans`."""
    outcomes = {name: built if isinstance(built, Failure) else attempt(built.fit) for name, built in offers.items()}
    fits = {name: fit for name, fit in outcomes.items() if not isinstance(fit, Failure)}
    notes = {name: failure.reason for name, failure in outcomes.items() if isinstance(failure, Failure)}
    if not fits:
        raise ValueError(" ".join(dict.fromkeys(notes.values())))
    # Likelihoods of different records cannot be compared.
    fullest = max(fits.values(), key=lambda fit: fit.nobs).design.used
    comparable = {name: fit for name, fit in fits.items() if np.array_equal(fit.design.used, fullest)}
    notes |= {name: "it did not converge" for name, fit in fits.items() if not fit.converged}
    notes |= {name: "it loses plots that lack its variables" for name in fits if name not in comparable}
    aic = {name: fit.aic for name, fit in comparable.items()}
    best = min(aic, key=lambda name: (not fits[name].converged, aic[name]))
    choices = pd.DataFrame(index=list(offers))
    choices["aic"] = pd.Series(aic)
    choices["chosen"] = choices.index == best
    choices["note"] = [notes.get(name, "") for name in offers]
    fit = fits[best]
    means = TrialMeans(*_means(fit, keys), choices)
    # A copy of the estimate leaves its factorisation behind, which frees the memory for the second stage.
    return Finished(MixedModelResults(fit.model, copy(fit.estimate), tuple(fit.warnings)), means)


def _means(fit: MixedModelResults, keys: list[str]) -> tuple[pd.Series, pd.DataFrame]:
    require_fit(fit, "two_stage", gaussian=True)
    genotype = keys[-1]
    if genotype not in fit.design.fixed.factors:
        raise ValueError(
            f"{genotype!r} must be a factor of the fixed formula, or its means would be shrunk twice. Add it, as "
            f"C({genotype}) if it holds numbers."
        )
    means = fit.means(keys)
    if set(keys) & set(means.nesting):  # a mean that held the effect of its block would pass it on as genetic
        means = fit.means(keys, nested=False)
    values = means.table["estimate"].rename(fit.design.response.name.strip("`")).rename_axis(keys)
    recorded = np.unique(rows_in(values.index, fit.design.records))  # a genotype may lack a trait
    values = values.iloc[recorded]
    confounded = values.index[values.isna()]
    if len(confounded):
        raise ValueError(
            f"the means of {len(confounded):,} genotypes ({few(confounded)}) are not estimable, "
            "since other fixed effects are confounded with them. Make those random."
        )
    covariance = means.vcov.to_numpy()[np.ix_(recorded, recorded)]
    try:
        is_singular = (np.linalg.cholesky(covariance).diagonal() ** 2 < 1e-12 * covariance.diagonal()).any()
    except np.linalg.LinAlgError:
        is_singular = True
    if is_singular:
        raise ValueError(
            f"the covariance of the means is singular. Give each genotype an effect of its own, as by {':'.join(keys)}."
        )
    return values, pd.DataFrame(covariance, values.index, values.index, copy=False)
