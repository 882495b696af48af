"""Heritability as a share of the diagonal of the dense V, and free of every arbitrary scale."""

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

import sommerpy as sp

METHODS = ["ratio", "cullis", "oakey"]
PARTS = [[3.0, -1.0], [-1.0, 2.0]]


def share(fit, method="ratio", term=0):
    return fit.heritability(term, method)["estimate"].to_numpy()


def known(random, covPar, rcov=None, data=None, context=None, **options):
    data = trials.trial() if data is None else data
    return sp.mmes("y ~ env", random, rcov, data, covPar=covPar, context=trials.context() | (context or {}), **options)


def flock(generations=4, size=12):
    """A closed flock, which soon becomes inbred. The founders have no record."""
    rng = np.random.default_rng(2)
    ids = np.arange(1, generations * size + 1)
    before = (ids - 1) // size * size - size
    sire, dam = before + rng.integers(1, 3, len(ids)), before + rng.integers(3, size + 1, len(ids))
    pedigree = pd.DataFrame({"id": ids, "sire": sire * (before >= 0), "dam": dam * (before >= 0)})
    return sp.pedigree(pedigree), pedigree[size:].assign(y=rng.normal(size=len(ids) - size), env=ids[size:] % 2)


@pytest.mark.parametrize("method", METHODS)
def test_no_scale_matters(method):
    def fitted(unit, weight, scale):
        data = trials.trial().assign(y=lambda d: unit * d["y"], w=lambda d: weight * d["w"])
        K = sp.covariance(scale * trials.context()["K"].to_frame())
        fit = sp.mmes("y ~ env", "vsm(ism(id), Gu=K) + env:id", data=data, weights="w", context={"K": K})
        return fit.heritability(0, method)

    for scales in [(1e-4, 1, 1), (1, 1e5, 1), (1, 1, 1e-5), (1e3, 1e-3, 40)]:
        assert_allclose(fitted(*scales), fitted(1, 1, 1), rtol=1e-3)


@pytest.mark.parametrize(
    "tag", [sp.covariance, lambda K: sp.precision(pd.DataFrame(np.linalg.inv(K), K.index, K.index))]
)
@pytest.mark.parametrize("name", ["K", "ped"])
def test_a_given_matrix_counts_with_its_mean_diagonal_over_the_recorded_levels(tag, name):
    K = 3 * trials.context()[name].to_frame()
    data = trials.trial().query("env != 'a' or id > 'g05'")
    fit = known("vsm(dsm(env), ism(id), Gu=K)", [0.5 * np.eye(5), 2.0], data=data, context={"K": tag(K)})
    diagonal = pd.Series(np.diag(K), K.index)
    genetic = 0.5 * data.groupby("env")["id"].agg(lambda ids: diagonal[ids.unique()].mean()).astype(float)
    assert_allclose(share(fit), genetic / (genetic + 2))


def test_an_inbred_pedigree_keeps_its_base():
    A, data = flock()
    assert A.inbreeding.mean() > 0.03
    assert_allclose(share(known("vsm(ism(id), Gu=A)", [1, 3], data=data, context={"A": A})), 0.25)
    fit = known("strm(id, dam, Gu=A) + dam", [PARTS, 1, 5], data=data, context={"A": A})
    assert_allclose(share(fit), np.array([3, 2]) / (3 + 2 - 1 + 1 + 5))  # Willham's phenotypic variance
    assert_allclose(share(fit, term=1), 0.1)


def test_single_step_keeps_the_base_only_if_it_is_on_it():
    A, data = flock()
    A22 = A.submatrix(data["id"][-12:])
    on_base = sp.H_mat(A, sp.covariance(0.5 * A22 + 0.5 * np.diag(np.diag(A22))), blend=0)
    assert_allclose(share(known("strm(id, dam, Gu=H)", [PARTS, 6], data=data, context={"H": on_base})), [0.3, 0.2])
    off_base = sp.H_mat(A, sp.covariance(2 * A22), blend=0, tune=False)
    genetic = np.diag(off_base.submatrix(data["id"])).mean()
    fit = known("vsm(ism(id), Gu=H)", [1, 1], data=data, context={"H": off_base})
    assert_allclose(share(fit), genetic / (genetic + 1))


@pytest.mark.parametrize("form", ["covariance", "precision"])
@pytest.mark.parametrize("other", ["dam", "foster"])
def test_parts_of_a_term_covary_through_a_given_matrix(form, other):
    A, data = flock(size=150)
    data["foster"] = np.roll(data["dam"], 1)
    K = A.to_frame()
    Gu = sp.covariance(K) if form == "covariance" else sp.precision(A.inverse, labels=A.labels)
    fit = known(f"strm(id, {other}, Gu=K)", [PARTS, 5], data=data, context={"K": Gu})
    own, mothers = (np.diag(K.loc[ids, ids]).mean() for ids in (data["id"], data[other].unique()))
    between = np.diag(K.loc[data["id"], data[other]]).mean()
    assert_allclose(share(fit), np.array([3 * own, 2 * mothers]) / (3 * own + 2 * mothers - 2 * between + 5))


@pytest.mark.parametrize("Gu", ["", ", Gu=ped", ", Gu=C"])
def test_an_overlay_counts_both_parents_and_their_relationship(Gu):
    data, A = trials.trial(), trials.context()["ped"].to_frame()
    C = A / np.sqrt(np.outer(np.diag(A), np.diag(A)))
    fit = known(f"vsm(ism(overlay(id, dam)){Gu})", [1, 2], context={"C": sp.covariance(C)})
    between = np.diag(C.loc[data["id"], data["dam"]]) if Gu else data["id"] == data["dam"]
    if "ped" in Gu:
        parents = dict(zip(A.index, trials.context()["ped"].parents.T))
        links = [
            sum(parents[a] == A.index.get_loc(b)) + sum(parents[b] == A.index.get_loc(a))
            for a, b in zip(data["id"], data["dam"])
        ]
        between = np.where(links, np.divide(links, 2), between)
    genetic = 2 + 2 * between.mean()
    assert_allclose(share(fit), genetic / (genetic + 2))


@pytest.mark.parametrize("term", ["vsm(usm(cbind(1, x)), ism(id))", "strm(id, vsm(ism(cbind(x)), ism(id)))"])
def test_a_random_regression_has_one_share_whatever_the_origin(term):
    x = trials.trial()["x"]
    regression = np.mean(3 - 2 * x + 2 * x**2)
    shift = np.array([[1, -50], [0, 1]])
    for origin, sigma in [(0, PARTS), (50, shift @ PARTS @ shift.T)]:
        fit = known(f"{term} + col", [sigma, 1, 2], data=trials.trial().assign(x=x + origin))
        assert_allclose(share(fit), [regression / (regression + 3)])
        assert_allclose(share(fit, term=1), 1 / (regression + 3))


def test_each_environment_has_its_own_curve():
    fit = known("vsm(dsm(env), usm(leg(x, 1)), ism(id))", [np.kron(np.eye(5), PARTS), 1.0])
    V = pd.Series(textbook.marginal_covariance(fit.estimate.problem, fit.estimate.theta).diagonal())
    assert_allclose(share(fit), 1 - 1 / V.groupby(trials.trial()["env"].to_numpy()).mean())
    assert fit.heritability(0).index[0] == "a:leg0 + a:leg1"


@pytest.mark.parametrize("method", METHODS)
def test_markers_give_the_heritability_of_their_lines_in_any_coding(method):
    data = trials.trial().query("rep == 0").groupby("id").head(3)
    markers = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (12, 20)), trials.LINES[:12])
    centred = markers - markers.mean()
    G = sp.covariance(centred @ centred.T)
    expected = share(known("vsm(ism(id), Gu=G)", [0.1, 1], data=data, context={"G": G}), method)
    for coded, sigma2 in [(markers, 0.1), (markers - 1, 0.1), (10 * centred, 0.001)]:
        fit = known("vsm(ism(M))", [sigma2, 1], data=data, context={"M": coded.loc[data["id"]].to_numpy()})
        assert_allclose(share(fit, method), expected)


def test_an_incidence_matrix_is_its_factor():
    Z = textbook.indicators(trials.trial()["id"])
    assert_allclose(share(known("vsm(ism(Z))", [1, 3], context={"Z": Z})), 0.25)


@pytest.mark.parametrize("rcov", ["units", "vsm(dsm(env), ism(units))", "vsm(dsm(env), ar1m(col), ar1m(row))"])
@pytest.mark.parametrize("linked", [False, True])
def test_the_residual_is_that_of_the_weighted_records(rcov, linked):
    data = trials.trial()
    W = np.diag(data["w"]) + 0.3 * linked * np.equal.outer(data["plot"].to_numpy(), data["plot"].to_numpy())
    fit = sp.mmes("y ~ env", "id", rcov, data, W=W)
    problem, U = fit.estimate.problem, np.linalg.cholesky(W, upper=True)

    def ratio(theta):
        V = np.linalg.solve(U, np.linalg.solve(U, textbook.marginal_covariance(problem, theta)).T)
        return theta[0] / V.diagonal().mean()

    theta = fit.estimate.theta
    gradient = np.array([(ratio(theta + h) - ratio(theta - h)) / 2e-6 for h in 1e-6 * np.eye(len(theta))])
    error = np.sqrt(gradient @ fit.estimate.uncertainty.covariance @ gradient)
    assert_allclose(fit.heritability(0).iloc[0], [ratio(theta), error], rtol=1e-6)


def test_after_two_stages_the_residual_is_the_error_of_the_means():
    stages = sp.two_stage(
        trials.trial(), "env", "id", {"fixed": "y ~ id + x"}, {"fixed": "y ~ env", "random": "id + env:id"}
    )
    genetic, interaction = stages.second.varcomp["estimate"][:2]
    error = np.mean(stages.means["std_error"] ** 2)
    assert_allclose(share(stages.second), genetic / (genetic + interaction + error))


def test_the_array_fits_follow_the_same_rule():
    data = sp.sim_genomic(n=300, p=200, pops=2)
    exact = sp.reml_exact(data.y, data.G)
    table = pd.DataFrame({"id": range(300), "y": data.y})
    fit = sp.mmes("y ~ 1", "vsm(ism(id), Gu=G)", data=table, context={"G": sp.covariance(data.G, labels=range(300))})
    assert_allclose(fit.heritability(0).iloc[0], [exact.h2, exact.se["h2"]], rtol=1e-3)
    assert sp.reml_exact(data.y, lambda V: 7 * data.G @ V).h2 == pytest.approx(exact.h2)
    sketch = sp.reml_sketch(data.y, aslinearoperator(sparse.csr_array(7 * data.G)))
    assert abs(sketch.h2 - exact.h2) < 3 * sketch.mc_error["h2"] < 0.1
