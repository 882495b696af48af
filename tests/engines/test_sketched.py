"""The sketch's kernels and preconditioner under G ⊗ W, against the dense matrices."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.engines import planner, sketch
from sommerpy.engines.sketched import JointFactor, Kernel, KroneckerFactor, principal

LINES, SITES = 40, 12


@pytest.fixture(scope="module")
def trial():
    """The model, and its two kernels over the records."""
    rng = np.random.default_rng(0)
    G = np.cov(rng.normal(size=(LINES, 60)) + rng.normal(size=(4, 60))[np.arange(LINES) % 4])
    W = np.cov(rng.normal(size=(SITES, 15)))
    cells = np.flatnonzero(rng.random(SITES * LINES) < 0.4)
    site, line = np.divmod(rng.permutation(np.append(cells, cells[:30])), LINES)
    kernels = [G[np.ix_(line, line)], G[np.ix_(line, line)] * W[np.ix_(site, site)] / W[0, 0]]
    y = rng.multivariate_normal(np.zeros(len(line)), sum(kernels) + np.eye(len(line)))
    model = sp.MixedModel.from_formula(
        "y ~ C(site)",
        pd.DataFrame({"y": y, "site": site, "line": line}),
        "~ vsm(ism(line), Gu=G) + vsm(ownm(site, K=W), ism(line), Gu=G)",
        context={"G": sp.covariance(G, range(LINES)), "W": pd.DataFrame(W / W[0, 0])},
    )
    return model, G, kernels


@pytest.mark.parametrize("width", [1, 100])
def test_products_with_and_without_the_empty_cells(trial, width):
    model, _, kernels = trial
    V = np.random.default_rng(1).normal(size=(len(kernels[0]), width))
    for term, K in zip(model.design.problem().random, kernels):
        assert_allclose(Kernel(term).multiply(V), K @ V, atol=1e-10)


def test_a_factor_keeps_the_largest_pairs(trial):
    model, G, _ = trial
    kernel = Kernel(model.design.problem().random[1])
    values, vectors = np.linalg.eigh(np.kron(kernel.sigma, G))
    expected = kernel.term.Z @ (vectors[:, -50:] * np.sqrt(values[-50:]))
    factor = KroneckerFactor.leading(kernel, principal(np.linalg.cholesky(G)), 50)
    assert_allclose(factor.times(factor.inner(np.eye(kernel.size))), expected @ expected.T, atol=1e-10)


def test_whole_factors_invert_the_covariance_up_to_its_shift(trial):
    model, G, kernels = trial
    project = model.design.problem().least_squares.residuals
    F_A = principal(np.linalg.cholesky(G))
    factors = [KroneckerFactor.leading(Kernel(term), F_A, SITES * LINES) for term in model.design.problem().random]
    joint = JointFactor(factors, project)
    S = project(np.eye(len(kernels[0])))
    shift = 0.7 + (joint.gram.diagonal() * np.repeat([2.0, 0.5], joint.ranks)).min()
    V = 2.0 * kernels[0] + 0.5 * kernels[1] + shift * S
    assert_allclose(project(joint.preconditioner(np.array([2.0, 0.5]), 0.7)(S @ V @ S)), shift * S, atol=1e-9)


def test_solves_that_outgrow_the_subspace_give_the_same_fit(trial, monkeypatch):
    model, _, _ = trial
    whole = model.fit(control={"formulation": "sketch"})
    monkeypatch.setattr(sketch, "KRYLOV_ROOM", 1)
    monkeypatch.setattr(sketch, "RESERVE", 1)
    monkeypatch.setitem(planner.ROUTES, "sketch", partial(sketch.Sketch, rank=10))
    cramped = model.fit(control={"formulation": "sketch"})
    assert cramped.converged
    assert cramped.engineDiagnostics["iterative"]["subspace"] < whole.engineDiagnostics["iterative"]["subspace"]
    assert_allclose(cramped.varcomp["estimate"], whole.varcomp["estimate"], rtol=1e-3)
    gaps = cramped.varcomp["estimate"] - model.fit().varcomp["estimate"]
    assert (gaps.abs() < 3 * cramped.varcomp["mc_error"]).all()
