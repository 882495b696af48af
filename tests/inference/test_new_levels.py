"""Predictions at levels that a kernel or a distance defines, against dense universal kriging."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.linalg import inv
from numpy.testing import assert_allclose
from scipy.special import gamma, kv

import sommerpy as sp
from sommerpy.inference import unseen

ENVS = list("abcdef")
LINES = [f"g{i}" for i in range(9)]


def kernel(labels, rank, seed):
    root = np.random.default_rng(seed).normal(size=(len(labels), rank))
    return pd.DataFrame(root @ root.T, labels, labels)


def cells():
    """All the cells, and which have a record: none in the environments a and e, or of the last two lines."""
    rng = np.random.default_rng(1)
    data = pd.MultiIndex.from_product([ENVS, LINES], names=["env", "id"]).to_frame(index=False)
    data["t"] = data["env"].map(dict(zip(ENVS, [-1, 2, 3, 5, 9, 6])))
    data["half"] = data["env"].map(dict(zip(ENVS, [-1, 0.5, 1, 1.5, 3, 2])))
    data["x"], data["y"], data["east"], data["north"] = rng.normal(size=(4, len(data)))
    data["mate"] = rng.choice(LINES[:7], len(data))
    return data, (~data["env"].isin(["a", "e"]) & data["id"].isin(LINES[:7])).to_numpy()


DATA, SEEN = cells()
FULL, THIN, G = kernel(ENVS, 8, 2), kernel(ENVS, 2, 3), kernel(LINES, 12, 4)
MARKERS = sp.A_mat(pd.DataFrame(np.random.default_rng(5).integers(0, 3, (9, 5)), LINES))
PEDIGREE = sp.pedigree(pd.DataFrame({"id": LINES[3:], "sire": LINES[:2] * 3, "dam": LINES[2:8]}))
CONTEXT = {
    "FULL": FULL,
    "THIN": THIN.iloc[::-1],
    "G": sp.covariance(G),
    "Ginv": sp.precision(pd.DataFrame(inv(G), LINES, LINES)),
    "MARKERS": MARKERS,
    "PEDIGREE": PEDIGREE,
    "blend": lambda par: FULL + par[0] * THIN,
}


def over(K, rows, columns=None):
    K = K if isinstance(K, pd.DataFrame) else K.to_frame()
    return K.loc[DATA[rows], DATA[columns or rows]].to_numpy()


def lag(name):
    return np.subtract.outer(*[DATA[name].to_numpy()] * 2)


def same(name):
    return np.equal.outer(*[DATA[name].to_numpy()] * 2)


def matern(d, nu):
    h = np.sqrt(2 * nu) * np.maximum(d, 1e-12)
    return 2 ** (1 - nu) / gamma(nu) * h**nu * kv(nu, h)


def ar2(lags, first, second):
    rho = [1.0, first]
    for _ in range(lags.max()):
        rho.append(first * (1 - second) * rho[-1] + second * rho[-2])
    return np.array(rho)[lags]


DX, DY = lag("east"), lag("north")
ALONG, ACROSS = DX * np.cos(1) + DY * np.sin(1), DY * np.cos(1) - DX * np.sin(1)
PARENTS = (("id", "id"), ("id", "mate"), ("mate", "id"), ("mate", "mate"))
# Each term, and the covariance of all the cells up to a scale.
CASES = {
    "vsm(ownm(env, K=FULL))": over(FULL, "env"),
    "vsm(ownm(env, K=THIN), ism(id))": over(THIN, "env") * same("id"),
    "vsm(ownm(env, K=THIN), ism(id), Gu=G)": over(THIN, "env") * over(G, "id"),
    "vsm(ownm(env, K=FULL), ownm(id, K=MARKERS))": over(FULL, "env") * over(MARKERS, "id"),
    "vsm(ownm(id, K=PEDIGREE), ownm(env, K=THIN))": over(THIN, "env") * over(PEDIGREE, "id"),
    "vsm(ownm(overlay(id, mate), K=Ginv))": sum(over(G, *pair) for pair in PARENTS),
    "vsm(ownm(env, fun=blend, par=[0.7]), ism(id))": over(FULL + 0.7 * THIN, "env") * same("id"),
    "vsm(usm(cbind(1, x)), ownm(id, K=G))": over(G, "id")
    * (1 + np.outer(DATA["x"], DATA["x"]) + 0.1 * np.add.outer(*[DATA["x"].to_numpy()] * 2)),
    "strm(vsm(ownm(env, K=FULL), ism(id)), vsm(ownm(env, K=FULL), ism(mate)), Gu=G)": over(FULL, "env")
    * sum(over(G, a, b) * (1 if a == b else 0.1) for a, b in PARENTS),
    "vsm(metricm(east, north, range=2))": np.exp(-np.hypot(DX, DY) / 2),
    "vsm(metricm(east, north, model='power', rho=0.6, metric='manhattan'))": 0.6 ** (abs(DX) + abs(DY)),
    "vsm(metricm(east, north, range=c(1, 3), anisotropy='product'))": np.exp(-abs(DX) - abs(DY) / 3),
    "vsm(maternm(east, north, range=2, nu=1.3, anisotropy='geometric', angle=1, ratio=0.5))": matern(
        np.hypot(ALONG, 2 * ACROSS) / 2, 1.3
    ),
    "vsm(metricm(t, range=3), ism(id), Gu=G)": np.exp(-abs(lag("t")) / 3) * over(G, "id"),
    "vsm(ar1m(t, rho=-0.7), ism(id))": (-0.7) ** abs(lag("t")) * same("id"),
    "vsm(ar1m(C(half), rho=0.7), ownm(id, K=G))": 0.7 ** abs(2 * lag("half")) * over(G, "id"),
    "vsm(ar2m(t, pacf=c(0.6, -0.3)))": ar2(abs(lag("t")), 0.6, -0.3),
    "vsm(mam(C(half), order=2, theta=c(0.5, 0.3)))": np.select(
        [abs(lag("half")) == gap for gap in (0, 0.5, 1)], [1.34, 0.65, 0.3]
    ),
    "vsm(csm(env, rho=0.4), ism(id), Gu=G)": (0.4 + 0.6 * same("env")) * over(G, "id"),
    "vsm(ism(env), ism(id), Gu=G)": same("env") * over(G, "id"),
}


def at_start(term, engine="auto", data=DATA[SEEN]):
    model = sp.MixedModel.from_formula("y ~ x", data, term, context=CONTEXT)
    return model.fit(covPar=model.vcParams.assign(value=lambda t: t["start"]), control={"formulation": engine})


def kriged(fit, C):
    """The predictions of all the cells, the covariance of their errors, and that of their random parts."""
    term = fit.design.random[0]
    first = term.Z[[0]].toarray()[0]
    C = C * (first @ term.prior_times(fit.estimate.point.covariances[0], first[:, None])) / C[SEEN][0, SEEN][0]
    X = np.column_stack([np.ones(len(DATA)), DATA["x"]])
    Vi = inv(C[SEEN][:, SEEN] + fit.varcomp["estimate"].iloc[-1] * np.eye(SEEN.sum()))
    Phi = inv(X[SEEN].T @ Vi @ X[SEEN])
    to_beta = Phi @ X[SEEN].T @ Vi
    P = Vi - Vi @ X[SEEN] @ to_beta
    gap = X - C[:, SEEN] @ Vi @ X[SEEN]
    values = (X @ to_beta + C[:, SEEN] @ P) @ DATA["y"][SEEN]
    return values, C - C[:, SEEN] @ Vi @ C[SEEN] + gap @ Phi @ gap.T, C[:, SEEN] @ P @ C[SEEN]


@pytest.mark.parametrize("engine", ["henderson", "direct"])
@pytest.mark.parametrize("term", CASES)
def test_new_levels_are_kriged_with_their_errors(term, engine):
    fit = at_start(term, engine)
    values, errors, _ = kriged(fit, CASES[term])
    prediction = fit.get_prediction(DATA)
    assert_allclose(prediction.predicted_mean, values, atol=1e-8)
    assert_allclose(prediction.se_mean**2, errors.diagonal(), atol=1e-8)
    assert_allclose(fit.get_prediction(DATA[-1:]).se_mean ** 2, errors[-1, -1], atol=1e-8)


@pytest.mark.parametrize("term", ["vsm(ownm(env, K=THIN), ism(id), Gu=G)", "vsm(metricm(east, north, range=2))"])
def test_rows_taken_in_parts_get_the_same(term, monkeypatch):
    fit = at_start(term)
    monkeypatch.setattr(unseen, "PANEL_BYTES", 0)
    monkeypatch.setattr(unseen, "panels", lambda count, height: np.array_split(np.arange(count), count))
    assert_allclose(fit.predict(DATA), kriged(fit, CASES[term])[0], atol=1e-8)


def test_means_of_untested_environments():
    term = "vsm(ownm(env, K=THIN), ism(id), Gu=G)"
    fit = at_start(term)
    values, errors, blups = kriged(fit, CASES[term])
    means = fit.means("env:id", levels={"env": ENVS, "id": LINES, "x": 0})
    assert_allclose(means.table["estimate"], values - fit.params["x"] * DATA["x"], atol=1e-8)
    assert_allclose(means.VarU, blups, atol=1e-8)

    fit = sp.mmes("y ~ 1", term, data=DATA[SEEN], context=CONTEXT, covPar=[1, 1])
    by_cell = fit.means("env:id", levels={"env": ["a", "b", "e"], "id": LINES})
    by_line = pickle.loads(pickle.dumps(fit.means("id", levels={"env": ["a", "b", "e"], "id": LINES})))
    C = CASES[term] / THIN.loc["b", "b"] + 1e7  # a vague prior stands for the intercept
    errors = C - C[:, SEEN] @ np.linalg.solve(C[SEEN][:, SEEN] + np.eye(SEEN.sum()), C[SEEN])
    chosen = DATA["env"].isin(["a", "b", "e"]).to_numpy()
    assert_allclose(by_cell.vcov, errors[chosen][:, chosen], atol=1e-5)
    average = np.tile(np.eye(9), 3) / 3
    assert_allclose(by_line.vcov, average @ by_cell.vcov.to_numpy() @ average.T, atol=1e-10)


def test_crosses_never_made_are_predicted_after_saving(tmp_path):
    term = "vsm(ownm(env, K=FULL), ownm(id, K=MARKERS))"
    fit = sp.mmes("y ~ x", term, data=DATA[SEEN], context=CONTEXT, covPar=[0.5, 1])
    fit.save(tmp_path / "crosses.fit")
    assert_allclose(sp.load(tmp_path / "crosses.fit").predict(DATA), kriged(fit, CASES[term])[0], atol=1e-8)


def test_a_singular_kernel_has_the_likelihood_of_its_covariates():
    weather = pd.DataFrame([[1, 2], [0, 0], [-1, 1], [2, 0.5], [1, 1], [0.3, -2]], ENVS, ["rain", "heat"])
    data = DATA.join(weather, on="env")
    data["y"] += data["rain"] * np.tile(np.linspace(-2, 2, 9), 6)
    explicit = sp.mmes("y ~ 1", "vsm(ism(cbind(rain, heat)), ism(id))", data=data[SEEN])
    for engine in ("henderson", "direct"):
        arguments = {"context": {"K": weather @ weather.T}, "control": {"formulation": engine}}
        fit = sp.mmes("y ~ 1", "vsm(ownm(env, K=K), ism(id))", data=data[SEEN], **arguments)
        assert fit.llf == pytest.approx(explicit.llf, abs=1e-6)
        found, expected = (each.get_prediction(data).summary_frame() for each in (fit, explicit))
        assert_allclose(found, expected, atol=1e-3)  # two runs of the optimizer


@pytest.mark.parametrize(
    ("term", "row"),
    [
        ("vsm(ownm(env, K=FULL), ism(id))", {"env": "z"}),
        ("vsm(usm(env), ism(id))", {"env": "a"}),
        ("vsm(ar1m(t), ism(id))", {"t": 2.5}),
        ("vsm(ar1m(t), ism(id))", {"t": 10**9}),
        ("vsm(ar1m(t, variance='heterogeneous'), ism(id))", {"t": 7}),
        ("vsm(toeplitzm(t), ism(id))", {"t": 7}),
        ("vsm(metricm(east, north))", {"east": np.nan}),
    ],
)
def test_a_level_that_nothing_defines_is_not_predicted(term, row):
    records = DATA[SEEN][:2]
    with pytest.warns(sp.ModelWarning, match="1 of the 2 rows"):
        found = at_start(term).predict(pd.concat([records[:1].assign(**row), records[1:]]))
    assert found.isna().tolist() == [True, False]


def test_a_kernel_that_is_no_covariance_beyond_the_records_is_refused():
    K = FULL.copy()
    K.loc["a", "a"] = 1e-3
    fit = sp.mmes("y ~ 1", "vsm(ownm(env, K=K), ism(id))", data=DATA[SEEN], context={"K": K}, covPar=[1, 1])
    with pytest.raises(ValueError, match="with the new levels, must be positive semidefinite"):
        fit.predict(DATA)


def test_a_misspelt_level_of_an_exchangeable_factor_is_named():
    fit = at_start("vsm(csm(env), ism(id))")
    with pytest.warns(sp.ModelWarning, match="'B' and 'b'"):
        fit.predict(DATA[SEEN][:1].assign(env="B"))
    with pytest.raises(ValueError, match="not in the fit's 'env'"):
        fit.means("env", levels={"env": "z"})


def test_a_singular_kernel_is_no_residual():
    with pytest.raises(ValueError, match="Move it to random"):
        sp.mmes("y ~ 1", rcov="vsm(ownm(env, K=THIN), ism(id))", data=DATA, context=CONTEXT)
