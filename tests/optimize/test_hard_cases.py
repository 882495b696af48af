"""Likelihoods that are hard to compute or to climb, through the public fit."""

import numpy as np
import pandas as pd
import pytest
import textbook
from numpy.testing import assert_allclose
from scipy import linalg, optimize

import sommerpy as sp
from sommerpy.engines import guarded
from sommerpy.engines.lifted import Lifted

FIELD = "vsm(ar1m(col), ar1m(row))"
SPARSE = {"solve": {"method": "ldlt"}}


def crossed(**sizes):
    return pd.MultiIndex.from_product([range(size) for size in sizes.values()], names=sizes).to_frame(index=False)


def serial(size, rho):
    return linalg.toeplitz(rho ** np.arange(size))


def two_range_field(seed, columns=10, rows=16):
    """A smooth trend, a rough one and noise."""
    rng = np.random.default_rng(seed)

    def draw(rho):
        return linalg.cholesky(np.kron(serial(columns, rho), serial(rows, rho)), lower=True) @ rng.normal(size=n)

    n = columns * rows
    return crossed(col=columns, row=rows).assign(y=draw(0.97) + 0.8 * draw(0.25) + 0.4 * rng.normal(size=n))


@pytest.mark.parametrize("spares", [guarded.SPARES, (Lifted,)], ids=["any spare", "sparse spare"])
@pytest.mark.parametrize("is_residual", [True, False])
@pytest.mark.parametrize(("variance", "rho"), [(1e-5, 0.99999), (30.0, 0.999999), (0.1, -0.99999), (1e-9, 0.5)])
def test_a_nearly_singular_field_keeps_its_likelihood(monkeypatch, spares, is_residual, variance, rho):
    monkeypatch.setattr(guarded, "SPARES", spares)
    data = two_range_field(0).drop(index=[3, 50])
    V = variance * np.kron(serial(10, rho), serial(16, rho))[np.ix_(data.index, data.index)] + 0.9 * np.eye(len(data))
    terms = [("units", 0.9), (FIELD, [variance, rho, rho])]
    (random, first), (rcov, second) = terms if is_residual else terms[::-1]
    fit = sp.mmes("y ~ 1", random, rcov, data, covPar=[first, second], control=SPARSE)
    X = np.ones((len(data), 1))
    assert fit.llf == pytest.approx(
        textbook.log_likelihood(data["y"].to_numpy(), X, V), abs=1e-5
    )  # the sparse spare keeps 8 digits
    assert fit.bse.item() == pytest.approx(np.linalg.solve(V, X).sum() ** -0.5, rel=1e-5)
    assert_allclose(fit.predict(), sp.mmes("y ~ 1", random, rcov, data, covPar=[first, second]).predict(), atol=1e-6)


def test_a_point_that_has_lost_its_digits_is_refused(monkeypatch):
    monkeypatch.setattr(guarded, "SPARES", ())
    with pytest.raises(ValueError, match="singular"):
        sp.mmes("y ~ 1", "units", FIELD, two_range_field(0), covPar=[80, [1e-4, 0.99999, 0.99999]], control=SPARSE)


def dense_field_maximum(data, rho):
    """From one start, for row and column effects, a field and a nugget."""
    y = data["y"].to_numpy()
    lines = [Z @ Z.T for Z in map(textbook.indicators, (data["col"], data["row"]))]

    def loss(p):
        V = p[0] * lines[0] + p[1] * lines[1] + p[2] * np.kron(serial(10, p[3]), serial(16, p[4]))
        return -textbook.log_likelihood(y, np.ones((len(y), 1)), V + p[5] * np.eye(len(y)))

    bounds = [(0, 9), (0, 9), (0, 9), (-0.9, 0.999), (-0.9, 0.999), (1e-6, 9)]
    return -optimize.minimize(loss, [0.01, 0.01, 0.5, rho, rho, 0.5], bounds=bounds, method="SLSQP").fun


@pytest.mark.parametrize("seed", [12, 13])
def test_the_higher_of_a_short_and_a_long_range_is_found(seed):
    data = two_range_field(seed)
    short, long = (dense_field_maximum(data, rho) for rho in (0.1, 0.93))
    assert abs(short - long) > 0.1
    assert sp.mmes("y ~ 1", f"col + row + {FIELD}", data=data).llf > max(short, long) - 1e-4


def test_each_section_takes_its_own_range():
    parts = {seed: two_range_field(seed) for seed in (9, 12, 13)}
    separate = sum(sp.mmes("y ~ 1", "units", FIELD, data).llf for data in parts.values())
    series = pd.concat(parts, names=["env"]).reset_index()
    fit = sp.mmes("y ~ 0 + C(env)", "vsm(dsm(env), ism(units))", f"dsumm({FIELD}, by=env)", series)
    assert fit.converged
    assert fit.llf == pytest.approx(separate, abs=1e-3)


def test_a_ridge_towards_a_correlation_of_one_is_not_crawled_along():
    rng = np.random.default_rng(1)
    data = crossed(col=10, row=16)
    walks = rng.normal(size=10).cumsum()[data["col"]] + rng.normal(size=16).cumsum()[data["row"]]
    fit = sp.mmes("y ~ 1", FIELD, data=data.assign(y=0.3 * walks + rng.normal(size=160)))
    assert fit.converged and len(fit.history) < 60


@pytest.mark.parametrize("term", ["vsm(usm(cbind(1, t)), ism(id))", "covm(vsm(ism(id)), vsm(ism(cbind(t)), ism(id)))"])
def test_the_origin_of_a_slope_does_not_matter(term):
    rng = np.random.default_rng(2)
    data = crossed(id=30, t=6).sample(frac=0.9, random_state=0)
    data["y"] = rng.normal(size=30)[data["id"]] + rng.normal(0, 0.4, 30)[data["id"]] * data["t"] + rng.normal(size=162)
    near, far = (sp.mmes("y ~ t", term, data=data.assign(t=data["t"] + origin)) for origin in (0, 1990))
    assert far.llf == pytest.approx(near.llf, abs=1e-6)
    shift = np.array([[1, 1990], [0, 1]])
    assert_allclose(shift @ far.covariance(0).to_numpy() @ shift.T, near.covariance(0), rtol=1e-3, atol=1e-4)
    assert_allclose(far.fittedvalues, near.fittedvalues, atol=1e-3)
    assert_allclose(far.varcomp.iloc[2, 2:4].tolist(), near.varcomp.iloc[2, 2:4].tolist(), rtol=1e-3)
    assert far.pvalues["t"] == pytest.approx(near.pvalues["t"], rel=1e-2)
    assert len(far.model.fit(start=far).history) <= 2


def test_powers_of_a_calendar_year_are_refused_with_a_remedy_that_works():
    data = crossed(id=30, t=6).assign(y=np.random.default_rng(0).normal(size=180), year=lambda d: d["t"] + 2015)
    with pytest.raises(ValueError, match=r"collinear.*leg\(x, n\)"):
        sp.mmes("y ~ 1", "vsm(usm(cbind(1, year, square)), ism(id))", data=data.assign(square=data["year"] ** 2))
    assert sp.mmes("y ~ 1", "vsm(usm(leg(year, 2)), ism(id))", data=data).converged


def weighted_maximum(data):
    """By QR on the augmented least-squares problem with its heavy rows first, which no weights upset."""
    Z = textbook.indicators(data["id"])
    n, q = Z.shape

    def loss(logs):
        roots = np.sqrt(data["w"].to_numpy() / np.exp(logs[1]))
        A = np.vstack([roots[:, None] * np.c_[Z, np.ones(n), data["y"]], np.eye(q, q + 2) * np.exp(-logs[0] / 2)])
        R = np.abs(np.linalg.qr(A[np.argsort(-np.abs(A).max(axis=1))], mode="r").diagonal())
        log_det = q * logs[0] - 2 * np.log(roots).sum() + 2 * np.log(R[:-1]).sum()
        return ((n - 1) * np.log(2 * np.pi) + log_det + R[-1] ** 2) / 2

    return np.exp(optimize.minimize(loss, [0, 0], method="Nelder-Mead", options={"xatol": 1e-5}).x)


@pytest.mark.parametrize("heavy", ["id == 0 and rep < 2", "id < 10", "rep == 0", "rep > 0 or id > 2"])
def test_weights_far_apart_simply_fit(heavy):
    rng = np.random.default_rng(3)
    data = crossed(id=20, rep=4)
    data["w"] = np.where(data.eval(heavy), 1e12, 1.0)
    data["y"] = rng.normal(size=20)[data["id"]] + rng.normal(size=80) / np.sqrt(data["w"])
    fit = sp.mmes("y ~ 1", "id", data=data, weights="w")
    assert fit.converged
    assert_allclose(fit.varcomp["estimate"], weighted_maximum(data), rtol=1e-2)


def three_trials():
    rng = np.random.default_rng(4)
    data = crossed(env=3, id=25, rep=2).replace({"env": {0: "A", 1: "B", 2: "C"}})
    return data.assign(y=rng.normal(size=25)[data["id"]] + rng.normal(size=150))


@pytest.mark.parametrize("fixed", ["y ~ env", "y ~ 1"])
@pytest.mark.parametrize("rcov", ["vsm(dsm(env), ism(units))", "dsumm(units, by=env)", "vsm(usm(env), ism(id:rep))"])
@pytest.mark.parametrize("which", ["A", "C"])
def test_a_constant_trial_is_named_and_both_remedies_work(fixed, rcov, which):
    data = three_trials()
    data.loc[data["env"] == which, "y"] = 0.0
    with pytest.raises(ValueError, match=f"constant within '{which}'"):
        sp.mmes(fixed, "id", rcov, data)
    assert sp.mmes(fixed, "id", rcov, data[data["env"] != which]).converged
    assert sp.mmes(fixed, "id", data=data).converged


@pytest.mark.parametrize("rcov", ["vsm(dsm(env), ism(units))", "dsumm(units, by=env)"])
def test_a_trial_with_copied_replicates_is_named(rcov):
    data = three_trials()
    copied = data["env"] == "B"
    data.loc[copied, "y"] = data[copied].groupby("id")["y"].transform("first")
    with pytest.warns(sp.ModelWarning, match="records of 'B' exactly"):
        sp.mmes("y ~ env", "id", rcov, data)


@pytest.mark.parametrize("control", [{"formulation": route} for route in ("direct", "henderson", "spectral")])
def test_a_relationship_with_negative_eigenvalues_is_fitted_as_given(control):
    rng = np.random.default_rng(5)
    called = rng.random((80, 50)) > 0.05
    M = rng.normal(size=(80, 50)) * called
    K = M @ M.T / (1.0 * called @ called.T)
    assert np.linalg.eigvalsh(K)[0] < -0.02
    y = M @ rng.normal(0, 0.15, 50) + rng.normal(size=80)

    def loss(p):
        return -textbook.log_likelihood(y, np.ones((80, 1)), p[0] * K + p[1] * np.eye(80))

    best = optimize.minimize(loss, [1, 1], method="Nelder-Mead", options={"xatol": 1e-6, "fatol": 1e-9})
    context = {"K": sp.covariance(K, labels=range(80))}
    data = pd.DataFrame({"id": range(80), "y": y})
    fit = sp.mmes("y ~ 1", "vsm(ism(id), Gu=K)", data=data, context=context, control=control)
    assert fit.llf == pytest.approx(-best.fun, abs=1e-6)
    assert np.isfinite(fit.simulate(seed=0)).all(axis=None)
