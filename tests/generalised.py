"""Seeded records of every family, in groups or from a pedigree."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.genmod import families

import sommerpy as sp

links = families.links
FREE_ALPHA = {"working": {"estimateTheta": True}}


class Case(NamedTuple):
    response: str
    family: object
    control: dict | None = None


CASES = {
    "logit": Case("ill", families.Binomial()),
    "probit": Case("dead", families.Binomial(links.Probit())),
    "proportion": Case("binm(sick, trials=plants)", families.Binomial()),
    "poisson": Case("count", families.Poisson()),
    "negative binomial": Case("clumped", families.NegativeBinomial(alpha=1), FREE_ALPHA),
    "gamma": Case("size", families.Gamma(links.Log())),
    "inverse gaussian": Case("wait", families.InverseGaussian(links.Log())),
    "ordinal": Case("score", sp.Ordinal()),
    "ordinal logit": Case("grade", sp.Ordinal("logit")),
    "censored": Case("time", sp.Censored(right="alive")),
}


def observed(data, eta, rng):
    """The data with a response for each case."""
    n = len(eta)
    time = eta + 0.8 * rng.normal(size=n)
    limit = rng.normal(0.6, 0.5, n)
    plants = rng.integers(5, 60, n)
    grade = np.digitize(eta + rng.logistic(size=n), [0, 1.5])
    return data.assign(
        ill=1 * (eta + rng.logistic(size=n) > 0),
        dead=1 * (eta + rng.normal(size=n) > 0),
        plants=plants,
        sick=rng.binomial(plants, special.expit(eta)),
        count=rng.poisson(np.exp(1 + eta)),
        clumped=rng.poisson(np.exp(1.5 + eta) * rng.gamma(2.5, 0.4, n)),
        size=np.exp(eta) * rng.gamma(2, 0.5, n),
        wait=rng.wald(np.exp(eta), 5),
        score=1 + np.digitize(eta + rng.normal(size=n), [-0.5, 0.3, 1.2]),
        grade=pd.Categorical.from_codes(grade, ["none", "mild", "bad"], ordered=True),
        time=np.minimum(time, limit),
        alive=time > limit,
    )


def grouped(groups=30, size=8, seed=0):
    rng = np.random.default_rng(seed)
    n = groups * size
    group = np.repeat(np.arange(groups), size)
    data = pd.DataFrame({"group": group, "x": rng.normal(size=n), "diet": rng.choice(list("abc"), n)})
    eta = 0.5 * data["x"] + 0.5 * (data["diet"] == "b") + rng.normal(0, 0.7, groups)[group]
    return observed(data, eta.to_numpy(), rng)


def animals(count=1500, seed=0):
    """One record on each, with a genetic variance of 0.5, and their pedigree."""
    rng = np.random.default_rng(seed)
    sires = np.repeat(np.arange(count // 25), 25)
    dams = count // 25 + np.repeat(np.arange(count // 5), 5)
    founders = rng.normal(0, 0.5**0.5, dams.max() + 1)
    merit = (founders[sires] + founders[dams]) / 2 + rng.normal(0, 0.5, count)
    data = pd.DataFrame({"id": 10_000 + np.arange(count), "sire": sires + 1, "dam": dams + 1})
    pedigree = sp.pedigree(data)
    data = data.assign(x=rng.normal(size=count), merit=merit)
    return observed(data, merit + 0.5 * data["x"].to_numpy(), rng), pedigree


def two_traits(count=400, seed=0):
    """A weight and a score of each animal, correlated in their groups and in their residuals."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"animal": np.arange(count), "group": np.arange(count) // 8})
    by_group = rng.multivariate_normal([0, 0], [[0.5, 0.3], [0.3, 0.5]], count // 8)[data["group"]]
    weight, ease = (by_group + rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], count)).T
    traits = {"weight": 30 + 5 * weight, "ease": np.digitize(ease, [0, 0.8, 1.5])}
    return pd.concat([data.assign(trait=trait, y=y) for trait, y in traits.items()], ignore_index=True)


def fit(case, fixed="x + diet", random="group", data=None, **options):
    response, family, control = CASES[case]
    data = grouped() if data is None else data
    return sp.mmes(f"{response} ~ {fixed}", random, data=data, **{"family": family, "control": control} | options)


fitted = cache(fit)
