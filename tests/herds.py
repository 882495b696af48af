"""Records of every kind from one set of herds, and their distributions and likelihoods by textbook formulas."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import special, stats
from statsmodels.genmod import families
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import sommerpy as sp

links = families.links
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(120)
WEIGHTS /= WEIGHTS.sum()
LATENT = {"probit": stats.norm, "logit": stats.logistic, "cloglog": stats.gumbel_l}

# The response and the family. The last parameters of a score are its free thresholds, and of others α or φ.
KINDS = {
    "probit": ("sick", families.Binomial(links.Probit())),
    "logit": ("sick", families.Binomial()),
    "cloglog": ("sick", families.Binomial(links.CLogLog())),
    "Poisson": ("ticks", families.Poisson()),
    "NegativeBinomial": ("clumps", families.NegativeBinomial(alpha=1.0)),
    "Gamma": ("milk", families.Gamma(links.Log())),
    "probit score": ("score", sp.Ordinal()),
    "logit score": ("score", sp.Ordinal("logit")),
    "cloglog score": ("score", sp.Ordinal("cloglog")),
}
SCORES = np.array([1, 2, 3, 5])


def records(seed=3, herds=40, size=24):
    rng = np.random.default_rng(seed)
    n = herds * size
    data = pd.DataFrame({"herd": np.arange(n) // size, "feed": rng.choice(list("abc"), n), "x": rng.normal(size=n)})
    eta = -0.4 + data["feed"].map({"a": 0.0, "b": 0.5, "c": 1.0}) + 0.3 * data["x"]
    eta += 0.6 * rng.normal(size=herds)[data["herd"]]
    liability = eta + rng.normal(size=n)
    return data.assign(
        liability=liability,
        sick=(liability > 0).astype(int),
        score=SCORES[np.searchsorted([0.0, 0.6, 1.5], liability)],
        ticks=rng.poisson(np.exp(eta)),
        clumps=rng.poisson(np.exp(eta) * rng.gamma(2, 1 / 2, n)),
        milk=np.exp(eta) * rng.gamma(2, 1 / 2, n),
        weight=10 + eta + 2 * rng.normal(size=n),
    )


@cache
def fitted(kind):
    response, family = KINDS[kind]
    control = {"working": {"estimateTheta": kind == "NegativeBinomial"}}
    return sp.mmes(f"{response} ~ feed + x", "herd", data=records(), family=family, reml=False, control=control)


@cache
def stacked(random="vsm(usm(trait), ism(herd))"):
    data = records().rename_axis("record").reset_index()
    data = data.melt(["record", "herd", "feed"], ["weight", "score", "ticks"], "trait", "y")
    family = sp.familym("trait", {"weight": families.Gaussian(), "score": sp.Ordinal(), "ticks": families.Poisson()})
    return sp.mmes("y ~ trait * feed", random, data=data, family=family), data


def design(rows):
    return np.column_stack([np.ones(len(rows)), rows["feed"] == "b", rows["feed"] == "c", rows["x"]])


def estimates(kind):
    """β, σ², and the family's own."""
    fit = fitted(kind)
    own = {"Gamma": fit.varcomp["estimate"].iloc[1:], "NegativeBinomial": [getattr(fit.family, "alpha", 0)]}
    own = own.get(kind, getattr(fit.family, "thresholds", ())[1:])
    return np.r_[fit.params, fit.varcomp["estimate"].iloc[0], own]


def distribution(kind, eta, own):
    if kind in LATENT:
        return stats.bernoulli(LATENT[kind].cdf(eta))
    if kind == "Poisson":
        return stats.poisson(np.exp(eta))
    if kind == "Gamma":
        return stats.gamma(1 / own[0], scale=own[0] * np.exp(eta))
    return stats.nbinom(1 / own[0], 1 / (1 + own[0] * np.exp(eta)))


def probabilities(kind, eta, own):
    return np.diff(LATENT[kind.split()[0]].cdf(np.r_[-np.inf, 0.0, own, np.inf] - eta[..., None]))


def moments(kind, eta, own):
    """E y and E y²."""
    if kind.endswith("score"):
        return probabilities(kind, eta, own) @ SCORES, probabilities(kind, eta, own) @ SCORES**2
    mean, variance = distribution(kind, eta, own).stats()
    return mean, variance + mean**2


def over_herds(parameters, rows):
    """η at each node of the herd's effect."""
    return design(rows) @ parameters[:4] + np.sqrt(parameters[4]) * NODES[:, None]


@cache
def exact_covariance(kind):
    """Of `estimates`, from the Hessian of the likelihood by quadrature."""
    data = records()
    y = data[KINDS[kind][0]].to_numpy()

    def llf(parameters):
        effects = np.linspace(-4.5, 4.5, 55)[:, None]
        eta = design(data) @ parameters[:4] + effects
        if kind.endswith("score"):
            chances = probabilities(kind, eta, parameters[5:])[:, np.arange(len(y)), np.searchsorted(SCORES, y)]
        else:
            given = distribution(kind, eta, parameters[5:])
            chances = given.pdf(y) if kind == "Gamma" else given.pmf(y)
        by_herd = np.log(chances + 1e-300).reshape(len(eta), 40, -1).sum(axis=2)
        return special.logsumexp(by_herd + stats.norm.logpdf(effects, scale=np.sqrt(parameters[4])), axis=0).sum()

    return np.linalg.inv(-approx_hess(estimates(kind), llf))


def by_delta_method(kind, function):
    """A function's values at the estimates, and their covariance."""
    at = estimates(kind)
    values = np.ravel(function(at))
    J = approx_fprime(at, lambda parameters: np.ravel(function(parameters)), centered=True).reshape(len(values), -1)
    return values, J @ exact_covariance(kind) @ J.T
