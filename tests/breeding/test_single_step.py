"""Fits, marker effects and tests of a single step, against dense formulas."""

import numpy as np
import pandas as pd
import pytest
from numpy.linalg import inv
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.breeding import markers as marker_module

PEDIGREE = sp.pedigree(sp.datasets.load("simulated_pedigree"))
MARKERS = sp.datasets.load("simulated_markers")
MARKERS = MARKERS.loc[:, MARKERS[-60:].mean().between(0.3, 1.7)]
A = PEDIGREE.to_frame().to_numpy()
TYPED = MARKERS[-60:].sample(frac=1, random_state=0)
TWO = PEDIGREE.labels.get_indexer(TYPED.index)
RNG = np.random.default_rng(0)
SEEN = RNG.permutation(len(A))[:120]
DATA = pd.DataFrame({"id": np.tile(PEDIGREE.labels[SEEN], 2), "trait": np.repeat(["a", "b"], 120)})
DATA["y"] = RNG.normal(size=240)
SIGMA = np.array([[1.0, 0.4], [0.4, 0.8]])
ROUTES = {"exact": None, "pcg": {"solve": {"method": "pcg", "tol": 1e-12}}}
CASES = {
    "dense": (100, None, {}),
    "dense, weighted": (100, None, {"tau": 1.2, "omega": 0.7}),
    "markers": (30, None, {}),
    "markers, weighted": (30, None, {"tau": 1.2, "omega": 0.7}),
    "APY": (100, 20, {}),
}


def fitted(K, route="exact", data=DATA):
    model = sp.MixedModel.from_formula("y ~ trait", data, "~ vsm(usm(trait), ism(id), Gu=K)", context={"K": K})
    return model.fit(covPar=[SIGMA, 1.5], control=ROUTES[route])


def projection(H):
    Z = np.kron(np.eye(2), np.eye(len(A))[SEEN])
    X = np.kron(np.eye(2), np.ones((120, 1)))
    Vi = inv(Z @ np.kron(SIGMA, H) @ Z.T + 1.5 * np.eye(240))
    return Z, Vi - Vi @ X @ inv(X.T @ Vi @ X) @ X.T @ Vi


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", CASES)
def test_effects_are_back_solved_from_the_genotyped(case, route):
    count, core, options = CASES[case]
    typed = TYPED.iloc[:, :count]
    genomic = sp.A_mat(typed)
    M = (typed - typed.mean()).to_numpy()
    c = (typed.mean() * (1 - typed.mean() / 2)).sum()
    G = M @ M.T / c
    explained = M
    if core:
        genomic, diagonal = sp.APY(genomic, typed.index[:core]), G.diagonal()
        explained = G[:, :core] @ inv(G[:core, :core]) @ M[:core]
        G = explained @ explained.T / c
        np.fill_diagonal(G, diagonal)
    A22 = A[np.ix_(TWO, TWO)]
    Gw = 0.95 * G + 0.05 * A22
    shift, scale = np.linalg.solve([[1, Gw.diagonal().mean()], [1, Gw.mean()]], [A22.diagonal().mean(), A22.mean()])
    Gw = shift + scale * Gw
    precision = inv(A)
    precision[np.ix_(TWO, TWO)] += options.get("tau", 1) * inv(Gw) - options.get("omega", 1) * inv(A22)
    H = inv(precision)

    fit = fitted(sp.H_mat(PEDIGREE, genomic, **options), route)
    Z, P = projection(H)
    to_u = np.kron(SIGMA, H) @ Z.T
    u = (to_u @ P @ DATA["y"]).reshape(2, -1).T
    assert_allclose(fit.blups[0], u, atol=1e-8)

    to_a = np.kron(np.eye(2), 0.95 * scale / c * explained.T @ inv(Gw) @ np.eye(len(A))[TWO]) @ to_u
    a = (to_a @ P @ DATA["y"]).reshape(2, -1).T
    found = sp.marker_effects(fit)
    assert_allclose(found.effects, a, atol=1e-8)
    assert_allclose(found.bse, np.sqrt(np.diag(to_a @ P @ to_a.T)).reshape(2, -1).T, rtol=1e-5)
    new = MARKERS[:5]
    expected = (new.iloc[:, :count] - typed.mean()).to_numpy() @ a + u[TWO].mean(axis=0)
    assert_allclose(found.score(new), expected, atol=1e-8)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("count", [30, 100])
def test_association_takes_the_genotypes_that_the_pedigree_expects(count, route):
    typed = TYPED.iloc[:, :count]
    H = sp.H_mat(PEDIGREE, sp.A_mat(typed))
    fit = fitted(H, route)
    Z, P = projection(H.toarray())
    x = Z[:, : len(A)] @ A[:, TWO] @ inv(A[np.ix_(TWO, TWO)]) @ (typed - typed.mean()).to_numpy()
    y = DATA["y"].to_numpy()
    xPx = np.diag(x.T @ P @ x)
    b = x.T @ P @ y / xPx
    expected = np.column_stack([b, np.sqrt((y @ P @ y - b**2 * xPx) / 237 / xPx)])
    assert_allclose(sp.gwas(fit, coordinate="a").table[["effect", "std_error"]], expected, rtol=1e-5)
    some = sp.gwas(fit, typed.sort_index().iloc[:, :4], coordinate="a")
    assert_allclose(some.table[["effect", "std_error"]], expected[:4], rtol=1e-5)


def test_for_one_trait_the_two_statistics_differ_only_by_the_residual_scale():
    context = {"H": sp.H_mat(PEDIGREE, sp.A_mat(TYPED.iloc[:, :30]))}
    fit = sp.mmes("y ~ 1", "~ vsm(ism(id), Gu=H)", data=DATA, covPar=[1, 1], context=context)
    t2 = sp.marker_effects(fit).tvalues.iloc[:, 0] ** 2
    yPy = fit.estimate.point.r @ DATA["y"]
    assert_allclose(sp.gwas(fit).table["F"], t2 * 238 / (yPy - t2))


def test_the_markers_of_a_given_g_are_named_and_checked():
    G = sp.A_mat(TYPED)
    given = fitted(sp.H_mat(PEDIGREE, sp.covariance(3 * G.to_frame())))
    own = fitted(sp.H_mat(PEDIGREE, sp.covariance(G.to_frame()), blend=0.05 / (0.05 + 3 * 0.95)))
    assert_allclose(sp.marker_effects(given, TYPED[::-1]).effects, sp.marker_effects(own, G).effects, atol=1e-10)
    with pytest.raises(ValueError, match="not the additive relationship"):
        sp.marker_effects(given, TYPED.iloc[:, :50])


def test_the_markers_of_apy_give_the_values_of_its_core():
    fit = fitted(sp.APY(sp.A_mat(MARKERS), MARKERS.index[:40]), "pcg", DATA[DATA["id"].isin(MARKERS.index)])
    assert_allclose(sp.marker_effects(fit).score(MARKERS[:40]), fit.blups[0][:40], atol=1e-8)


@pytest.mark.parametrize("count", [30, 100])
def test_a_g_that_was_centred_first_has_the_effects_of_the_centred_markers(count):
    founders = pd.DataFrame({"id": PEDIGREE.labels, "sire": None, "dam": None})
    markers = pd.DataFrame(np.random.default_rng(0).binomial(2, 0.15, (60, count)), TYPED.index)
    far = sp.grm_matrix(markers, freq=np.full(count, 0.5))
    own = sp.A_mat(markers)
    H = sp.H_mat(founders, far)
    assert H.blend.is_centred
    same = sp.H_mat(founders, sp.covariance(own.to_frame() * own.scale / far.scale))
    first, second = sp.marker_effects(fitted(H)), sp.marker_effects(fitted(same), own)
    assert_allclose(first.effects, second.effects, atol=1e-9)
    assert_allclose(first.bse, second.bse, atol=1e-9)
    assert_allclose(first.score(markers), second.score(markers), atol=1e-9)


def test_a_solve_for_each_marker_of_a_large_single_step_is_refused(monkeypatch):
    monkeypatch.setattr(marker_module, "MOST_SOLVED", 10 * 2 * len(A))
    fit = fitted(sp.H_mat(PEDIGREE, sp.A_mat(TYPED)), "pcg")
    effects = sp.marker_effects(fit)
    for call in (lambda: effects.bse, lambda: sp.gwas(fit, coordinate="a")):
        with pytest.raises(ValueError, match="limit is 10.*largest effects"):
            call()
    assert sp.gwas(fit, TYPED.iloc[:, :10], coordinate="a").table["p"].count() == 10


@pytest.mark.parametrize("case", CASES)
def test_a_saved_fit_keeps_its_markers(case, tmp_path):
    count, core, options = CASES[case]
    G = sp.A_mat(TYPED.iloc[:, :count])
    fit = fitted(sp.H_mat(PEDIGREE, sp.APY(G, core) if core else G, **options), "pcg")
    fit.save(tmp_path / "step.fit")
    loaded = sp.load(tmp_path / "step.fit")
    assert_allclose(sp.marker_effects(loaded).score(MARKERS), sp.marker_effects(fit).score(MARKERS), atol=1e-10)
