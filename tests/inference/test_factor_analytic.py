"""Loadings and scores against the fitted covariance and the textbook formulas."""

from functools import cache

import numpy as np
import pytest
import trials
from numpy.linalg import inv
from numpy.testing import assert_allclose

import sommerpy as sp

LOADINGS = np.array([[1.2, 0], [0.9, 0.5], [1.0, -0.6], [0.4, 0.8], [0.7, 0.1]])


@cache
def fitted(factor):
    return trials.model(f"vsm({factor}, ism(id), Gu=K)").fit()


@pytest.mark.parametrize("factor", ["fam(env, k=2)", "fam(env, variance='homogeneous')", "rrm(env, k=2)"])
@pytest.mark.parametrize("rotation", [True, False])
def test_loadings_rebuild_the_covariance(factor, rotation):
    fit = fitted(factor)
    sigma, parts = fit.covariance(0).to_numpy(), fit.loadings(rotation=rotation)
    L = parts.loadings.to_numpy()
    assert_allclose(L @ L.T + np.diag(parts.specific), sigma, atol=1e-10)
    assert_allclose(parts.explained, 1 - parts.specific / sigma.diagonal())
    assert parts.explained_by_factor.sum() == pytest.approx(1 - parts.specific.sum() / sigma.trace())
    assert (L.sum(axis=0) >= 0).all()
    assert_allclose(np.triu(L.T @ L if rotation else L, 1), 0, atol=1e-10)
    relative = fit.loadings(0, varianceScale=False, rotation=rotation)
    assert_allclose(relative.loadings * np.sqrt(sigma[0, 0]), L, atol=1e-10)


def test_scores_follow_their_formulas():
    data = trials.trial()
    random = "vsm(fam(env, k=2, loadings=L, specific=c(.3, .5, .2, .6, .4), fixed=TRUE), ism(id))"
    fit = sp.mmes("y ~ env", random, data=data, context={"L": LOADINGS})
    U, parts = fit.blups[0].to_numpy(), fit.loadings()
    L, Pi = parts.loadings.to_numpy(), np.diag(1 / parts.specific)
    assert_allclose(fit.scores(), U @ inv(fit.covariance(0)) @ L)
    assert_allclose(fit.scores(method="bartlett"), U @ Pi @ L @ inv(L.T @ Pi @ L))


def test_reduced_rank_scores_rebuild_the_blups():
    fit = fitted("rrm(env, k=2)")
    assert_allclose(fit.scores() @ fit.loadings().loadings.T, fit.blups[0], atol=1e-9)
    with pytest.raises(ValueError, match="specific variances"):
        fit.scores(method="bartlett")


def test_a_zero_specific_variance_leaves_the_scores_finite():
    fit = fitted("fam(env, k=2)")
    assert fit.loadings().specific.min() < 1e-8
    assert np.isfinite(fit.scores(method="bartlett")).all(axis=None)


def test_other_terms_have_no_loadings():
    with pytest.raises(ValueError, match="no term whose only shaping factor"):
        fitted("dsm(env)").loadings()
    with pytest.raises(ValueError, match="units is not a term whose"):
        fitted("rrm(env, k=2)").loadings(-1)
