"""LSD, letters, Tukey and Dunnett, against R, SciPy's distributions and their definitions."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from statsmodels.genmod import families

import sommerpy as sp
from sommerpy.inference.means.letters import compact_letters
from sommerpy.inference.means.simultaneous import dunnett, tukey

R = json.loads((Path(__file__).parents[2] / "reference/r_comparisons.json").read_text())
OATS = sp.datasets.load("oats")
GAPPY = OATS[np.arange(1, 73) % 7 != 0]


def sharing(letters):
    sets = [set(re.findall(r"\D\d*", text)) for text in letters]
    return np.array([[bool(a & b) for b in sets] for a in sets])


def split_plot(data):
    return sp.mmes("yield ~ variety * factor(nitrogen)", "~ block + block:variety", data=data)


@pytest.mark.parametrize("case", ["balanced", "gappy", "wheat"])
def test_tukey_and_letters_match_emmeans(case):
    if case == "wheat":
        means = sp.mmes("yield ~ variety + factor(block)", data=sp.datasets.load("wheat")).means("variety")
    else:
        means = split_plot(OATS if case == "balanced" else GAPPY).means("variety:nitrogen")
    expected = R[case]

    def position(level):
        return expected["levels"].index(level if case == "wheat" else f"{level[1]:g} {level[0]}")

    p = np.zeros((len(expected["levels"]),) * 2)
    p[np.triu_indices(len(p), 1)] = expected["tukey"]
    pairs = means.pairwise(adjust="tukey")
    at = [position(level) for level in pairs["level1"]], [position(level) for level in pairs["level2"]]
    assert pairs["p_adjusted"].to_numpy() == pytest.approx((p + p.T)[at], abs=1e-5)

    letters = means.letters(adjust="none" if case == "wheat" else "tukey")["letters"]
    found = {expected["levels"][position(level)]: text for level, text in letters.items()}
    assert sharing(found[level] for level in expected["ranked"]).tolist() == sharing(expected["letters"]).tolist()
    # Several displays say the same: multcomp drops letters from the middle of a run, where we keep it whole.
    assert list(found) == expected["ranked"] or case == "wheat"  # which has tied means
    assert len(set("".join(letters))) <= len(set("".join(expected["letters"])))


@pytest.mark.parametrize("means", [2, 3, 20, 500])
@pytest.mark.parametrize("df", [1, 2.5, 11.3, 60, 2000, np.inf])
def test_tukey_is_the_studentised_range(means, df):
    t = np.array([0.0, 0.7, 2.5, 4.3, 6, 30])
    expected = stats.studentized_range.sf(np.sqrt(2) * t, means, df)
    assert tukey(t, np.full(6, df), means) == pytest.approx(expected, abs=2e-6)


def test_dunnett_matches_multcomp():
    means = sp.mmes("yield ~ factor(nitrogen) + block + variety", data=GAPPY).means("variety")
    pairs = means.pairwise(versus=means.table.index[0], adjust="dunnett")
    assert pairs["p_adjusted"].tolist() == pytest.approx(R["dunnett"], abs=1e-6)


@pytest.mark.parametrize(("kind", "tolerance"), [("replication", 2e-5), ("any", 1e-3)])  # both sides are sampled
def test_dunnett_is_the_multivariate_t(kind, tolerance):
    root = np.random.default_rng(0).normal(size=(5, 7))
    C = 0.4 + (np.diag(1 / np.arange(1, 6)) if kind == "replication" else root @ root.T / 7)
    t = np.array([0.5, 1.5, 2.2, 3.0, 4.0])
    joint = stats.multivariate_t(shape=C, df=9, seed=0)
    limits = np.outer(t, np.sqrt(C.diagonal()))
    expected = [1 - joint.cdf(limit, lower_limit=-limit, maxpts=300_000) for limit in limits]
    assert dunnett(t, np.full(5, 9.0), C) == pytest.approx(expected, abs=tolerance)


def test_lsd_of_a_split_plot_has_the_error_of_each_stratum():
    means = split_plot(OATS).means("variety")
    # Yates's whole-plot mean square, on 10 degrees of freedom, and 24 plots a variety
    assert means.lsd(0.01).tolist() == pytest.approx([stats.t.isf(0.005, 10) * np.sqrt(2 * 601.33 / 24)] * 3, rel=1e-4)


@pytest.mark.parametrize("size", [1, 8, 300])
def test_letters_are_shared_by_exactly_the_means_that_do_not_differ(size):
    rng = np.random.default_rng(size)
    values = np.sort(rng.normal(0, 3, size))
    variances = rng.uniform(0.1, 2, size)
    alike = np.abs(values[:, None] - values) < 2 * np.sqrt(variances[:, None] + variances)
    assert (sharing(compact_letters(alike)) == alike).all()


def test_a_mean_that_is_not_estimable_has_no_letter_and_is_not_counted():
    data = OATS[(OATS["variety"] != "Victory") | (OATS["nitrogen"] != 0)]
    with pytest.warns(sp.ModelWarning):
        means = split_plot(data).means("variety:nitrogen")
    assert (means.letters()["letters"] == "").tolist() == [False] * 11 + [True]
    pair = means.pairwise(adjust="tukey").dropna().iloc[0]
    expected = stats.studentized_range.sf(np.sqrt(2) * abs(pair["statistic"]), 11, pair["df"])
    assert pair["p_adjusted"] == pytest.approx(expected, abs=1e-6)


def test_dunnett_on_the_scale_of_the_response_takes_its_correlations():
    fit = sp.mmes("yield ~ factor(nitrogen)", "~ block", data=OATS, family=families.Poisson())
    means = fit.means("nitrogen", scale="response")
    pairs = means.pairwise(versus=means.table.index[2], adjust="dunnett", df=np.inf)
    L = np.delete(np.eye(4) - np.eye(4)[2], 2, axis=0)
    C = L @ means.vcov.to_numpy() @ L.T
    limit = abs(pairs["statistic"].iloc[2]) * np.sqrt(C.diagonal())
    expected = 1 - stats.multivariate_normal(cov=C, seed=0).cdf(limit, lower_limit=-limit)
    assert pairs["p_adjusted"].iloc[2] == pytest.approx(expected, abs=1e-4)


def test_dunnett_needs_a_check():
    with pytest.raises(ValueError, match="versus="):
        split_plot(OATS).means("variety").pairwise(adjust="dunnett")
