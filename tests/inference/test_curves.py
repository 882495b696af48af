"""Random regressions at chosen days, against covariances written out by hand and their finite differences."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import textbook
from numpy.testing import assert_allclose
from scipy import linalg

import sommerpy as sp

DAYS = np.array([5, 47.5, 100, 101, 230, 305])
AT = {"day": DAYS}
GENETIC = "vsm(usm(leg(day, 2)), ism(id), name='g')"
PERMANENT = "vsm(usm(leg(day, 1)), ism(cow), name='pe')"
BY_PERIOD = "vsm(dsm(period), ism(units))"


def basis(day, degree):
    t = (np.asarray(day, float) - 155) / 150
    return np.column_stack([np.sqrt(0.5) + 0 * t, np.sqrt(1.5) * t, np.sqrt(2.5) * (1.5 * t**2 - 0.5)][: degree + 1])


@cache
def records():
    """Two traits of 80 cows in 40 families, on seven days each."""
    rng = np.random.default_rng(4)
    cow = np.repeat(np.arange(80), 7)
    day = np.r_[5, 305, 100, 101, rng.integers(5, 306, len(cow) - 4)]
    tests = pd.DataFrame({"cow": cow, "id": cow // 2, "day": day, "herd": rng.integers(0, 2, len(cow))})
    tests["period"] = pd.cut(day, [0, 100, 200, 305], labels=["early", "mid", "late"])
    tests["dam"] = rng.integers(0, 40, 80)[cow]
    shared = rng.normal(size=(40, 3))
    frames = []
    for trait, scale in (("fat", 1.0), ("milk", 2.0)):
        genetic = (basis(day, 2) * (0.7 * shared + rng.normal(size=(40, 3)))[tests["id"]]).sum(axis=1)
        permanent = (basis(day, 1) * rng.normal(size=(80, 2))[cow]).sum(axis=1)
        noise = rng.normal(size=len(cow)) * np.exp(-day / 400)
        y = genetic + permanent + noise + rng.normal(size=40)[tests["dam"]]
        frames.append(tests.assign(trait=trait, y=scale * y))
    return pd.concat(frames, ignore_index=True)


@cache
def fitted(random=f"{GENETIC} + {PERMANENT}", rcov=BY_PERIOD, traits=False):
    data = records() if traits else records().query("trait == 'fat'")
    return sp.mmes("y ~ trait * day" if traits else "y ~ day", random, rcov, data)


def assert_matches(fit, function, values, errors):
    """`function` takes each term's Σ."""

    def at(theta):
        return np.ravel(function(*(sigma.matrix() for sigma in fit.estimate.problem.covariances(theta))))

    theta = fit.estimate.theta
    steps = 1e-5 * np.maximum(np.abs(theta), 1e-4)
    J = np.column_stack([(at(theta + step) - at(theta - step)) / (2 * step.sum()) for step in np.diag(steps)])
    assert_allclose(np.ravel(values), at(theta), rtol=1e-9, atol=1e-12)
    expected = np.sqrt(np.einsum("ij,jk,ik->i", J, fit.estimate.uncertainty.covariance, J))
    assert_allclose(np.ravel(errors), expected, rtol=1e-5, atol=1e-8)


def assert_heritability(fit, function, term="g", at=AT):
    table = fit.heritability(term, at=at)
    assert_matches(fit, function, table["estimate"], table["std_error"])
    return table


def along(S, sigma):
    return np.diag(S @ sigma @ S.T)


LINE = np.column_stack([np.ones(len(DAYS)), DAYS])
TWO_TRAITS = np.kron(np.eye(2), basis(DAYS, 1))
CASES = {
    "leg": (GENETIC, False, basis(DAYS, 2)),
    "cbind": ("vsm(usm(cbind(1, day)), ism(id), name='g')", False, LINE),
    "covm": ("covm(vsm(ism(id)), vsm(ism(cbind(day)), ism(id)), name='g')", False, LINE),
    "strm": ("strm(id, id:cbind(day), name='g')", False, LINE),
    "product": ("vsm(usm(trait), usm(leg(day, 1)), ism(id), name='g')", True, TWO_TRAITS),
    "unstructured": ("vsm(usm(trait:leg(day, 1)), ism(id), name='g')", True, TWO_TRAITS),
}


@pytest.mark.parametrize("case", CASES)
def test_each_spelling_gives_the_curve_and_its_errors(case):
    random, traits, S = CASES[case]
    fit = fitted(random, "vsm(dsm(trait), ism(units))" if traits else None, traits)

    def correlation(G, R):
        return S @ G @ S.T / np.sqrt(np.outer(along(S, G), along(S, G)))

    assert_matches(fit, lambda G, R: S @ G @ S.T, fit.covariance("g", at=AT), fit.covariance_se("g", at=AT))
    assert_matches(fit, correlation, fit.correlation("g", at=AT), fit.correlation_se("g", at=AT))
    table = assert_heritability(fit, lambda G, R: along(S, G) / (along(S, G) + np.repeat(np.diag(R), len(DAYS))))
    expected = [(trait, day) for trait in ("fat", "milk") for day in DAYS] if traits else list(DAYS)
    assert list(table.index) == list(fit.covariance("g", at=AT).columns) == expected


PERIOD = [0, 0, 0, 1, 2, 2]


@pytest.mark.parametrize("rcov", [BY_PERIOD, "dsumm(units, by=period)"])
def test_the_record_has_every_term_and_the_residual_of_its_class(rcov):
    def ratio(G, P, H, *R):
        genetic = along(basis(DAYS, 2), G)
        return genetic / (genetic + along(basis(DAYS, 1), P) + H[0, 0] + np.diag(linalg.block_diag(*R))[PERIOD])

    assert_heritability(fitted(f"{GENETIC} + {PERMANENT} + dam", rcov), ratio)


def test_each_trait_has_its_own_classes():
    def ratio(G, R):
        return along(TWO_TRAITS, G) / (along(TWO_TRAITS, G) + np.diag(R).reshape(2, 3)[:, PERIOD].ravel())

    assert_heritability(fitted(CASES["unstructured"][0], "vsm(dsm(trait:period), ism(units))", True), ratio)


def test_a_grouping_that_is_no_class_of_day_is_averaged_or_named():
    fit = fitted(GENETIC, "vsm(dsm(herd), ism(units))")
    share = fit.design.records["herd"].mean()
    S = basis(DAYS, 2)
    assert_heritability(fit, lambda G, R: along(S, G) / (along(S, G) + np.diag(R) @ [1 - share, share]))
    assert_heritability(fit, lambda G, R: along(S, G) / (along(S, G) + R[1, 1]), at=AT | {"herd": 1})


def test_other_spellings_of_a_regression_count_and_a_shared_trend_does_not():
    fit = fitted(f"{GENETIC} + cow:cbind(day) + vsm(ism(C(dam)), ism(leg(day, 1))) + vsm(ism(leg(day, 4)))", None)

    def ratio(G, slope, dam, trend, R):
        genetic = along(basis(DAYS, 2), G)
        return genetic / (genetic + slope[0, 0] * DAYS**2 + dam[0, 0] * (basis(DAYS, 1) ** 2).sum(axis=1) + R[0, 0])

    assert_heritability(fit, ratio)


def test_direct_and_maternal_curves_are_effects_of_their_own():
    fit = fitted("strm(vsm(usm(leg(day, 1)), ism(id)), vsm(usm(leg(day, 1)), ism(dam)), name='g')", None)
    same = (fit.design.records["id"] == fit.design.records["dam"]).mean()

    def ratio(G, R):
        direct, maternal = np.split(TWO_TRAITS, 2)
        total = along(direct, G) + along(maternal, G) + 2 * same * np.diag(direct @ G @ maternal.T) + R[0, 0]
        return along(TWO_TRAITS, G) / np.tile(total, 2)

    assert list(assert_heritability(fit, ratio).index.unique("effect")) == ["id", "dam"]
    assert_allclose(fit.covariance("g", at=AT), TWO_TRAITS @ fit.covariance("g").to_numpy() @ TWO_TRAITS.T)


def test_weights_a_known_matrix_and_a_second_covariate_are_averaged_over_the_records():
    data = records().query("trait == 'fat'")
    data = data.assign(w=1.0 + data["herd"], age=np.cos(data["cow"]) + data["herd"])
    K = sp.covariance(2 * np.eye(40) + 0.5, labels=range(40))
    random = "vsm(usm(cbind(1, day, age)), ism(id), Gu=K, name='g') + vsm(metricm(day), ism(cow))"
    fit = sp.mmes("y ~ day", random, data=data, weights="w", context={"K": K})

    def ratio(G, P, R):
        rows = (data.assign(one=1.0, day=day)[["one", "day", "age"]].to_numpy() for day in DAYS)
        genetic = np.array([2.5 * along(S, G).mean() for S in rows])
        return genetic / (genetic + P[0, 0] + R[0, 0] * (1 / data["w"]).mean())

    assert_heritability(fit, ratio)
    with pytest.raises(ValueError, match="also depends on.*age"):
        fit.covariance("g", at=AT)
    assert len(fit.plot.curves(at={"age": 0.5, "cow": 3}).axes) == 3


def test_a_liability_has_the_residual_of_its_link():
    data = records().query("trait == 'fat'").assign(y=lambda frame: 1 * (frame["y"] > 0))
    fit = sp.mmes("y ~ day", "vsm(usm(leg(day, 1)), ism(id), name='g')", data=data, family=sm.families.Binomial())
    S = basis(DAYS, 1)
    assert_heritability(fit, lambda G, R: along(S, G) / (along(S, G) + np.pi**2 / 3))


def test_dates_serve_as_days():
    start = pd.Timestamp("2024-01-01")
    data = records().query("trait == 'fat'").assign(day=lambda frame: start + pd.to_timedelta(frame["day"], "D"))
    fit = sp.mmes("y ~ leg(day, 1, intercept=False)", f"{GENETIC} + {PERMANENT}", BY_PERIOD, data)
    table = fit.heritability("g", at={"day": start + pd.to_timedelta(DAYS, "D")})
    assert_allclose(table, fitted().heritability("g", at=AT), rtol=1e-4)
    assert len(fit.plot.curves().axes) == 3


@pytest.mark.parametrize("weights", [None, {"milk": 2.0, "fat": -1.0}])
def test_the_index_over_days_has_the_dense_prediction_error(weights):
    days = range(5, 306)
    if weights is None:
        fit, w = fitted(), basis(days, 2).sum(axis=0)
    else:
        fit = fitted(CASES["unstructured"][0], "vsm(dsm(trait), ism(units))", True)
        w = np.kron([-1.0, 2.0], basis(days, 1).sum(axis=0))
    problem, theta = fit.estimate.problem, fit.estimate.theta
    P = textbook.projection(textbook.marginal_covariance(problem, theta), problem.X.toarray())
    G = textbook.priors(problem, theta)[0]
    L = np.kron(w, np.eye(40))
    B = problem.random[0].Z @ G @ L.T
    prior = along(L, G)
    table = sp.selection_index(fit, weights, "g", at={"day": days}).sort_index()
    assert_allclose(table["index"], B.T @ P @ problem.y, rtol=1e-7)
    assert_allclose(table["std_error"] ** 2, prior - along(B.T, P), rtol=1e-7)
    assert_allclose(table["reliability"], along(B.T, P) / prior, rtol=1e-7)


def test_an_index_of_several_traits_needs_weights_or_one_trait():
    fit = fitted(CASES["unstructured"][0], "vsm(dsm(trait), ism(units))", True)
    with pytest.raises(ValueError, match="weights by name.*fat.*milk"):
        sp.selection_index(fit, at=AT)
    assert_allclose(sp.selection_index(fit, at=AT | {"trait": "milk"}), sp.selection_index(fit, {"milk": 1}, at=AT))


def test_a_saved_fit_gives_the_same(tmp_path):
    fit = fitted()
    fit.save(tmp_path / "fit.smr")
    loaded = sp.load(tmp_path / "fit.smr")
    for name in ("covariance", "covariance_se", "correlation_se", "heritability"):
        assert_allclose(getattr(loaded, name)("g", at=AT), getattr(fit, name)("g", at=AT), atol=1e-10)
    assert_allclose(sp.selection_index(loaded, term="g", at=AT), sp.selection_index(fit, term="g", at=AT))
    assert len(loaded.plot.curves().axes) == 3


def test_the_plot_draws_the_tables():
    fit = fitted(CASES["unstructured"][0], "vsm(dsm(trait), ism(units))", True)
    variances, heritability, correlations = fit.plot.curves().axes[3:]
    days, drawn = heritability.lines[0].get_data()
    at = {"day": days}
    assert_allclose(days[[0, -1]], [5, 305])
    assert_allclose(drawn, fit.heritability("g", at=at).loc["milk", "estimate"])
    assert_allclose(variances.lines[1].get_ydata() / variances.lines[0].get_ydata(), drawn)
    assert_allclose(correlations.lines[-1].get_ydata(), np.diag(fit.correlation("g", at=at).loc["milk", "fat"]))


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ({"day": [100, 400]}, r"cover 5 to 305.*400.*range=c\(5, 400\)"),
        ({"dya": [100]}, "does not use.*day"),
        ([5, 10], "by column"),
        ({"day": []}, "no value"),
        ({"day": [5, np.nan]}, "missing"),
        ({"day": [5, 5]}, "values of day"),
        ({"day": ["early"]}, "must hold numbers"),
        ({"day": 5, "period": "never"}, "never"),
    ],
)
def test_points_that_mean_nothing_are_refused(at, message):
    fit = fitted()
    for call in (fit.covariance, fit.heritability, lambda term, at: sp.selection_index(fit, term=term, at=at)):
        with pytest.raises(ValueError, match=message):
            call("g", at=at)


def test_a_line_beyond_the_records_says_so():
    fit = fitted(CASES["cbind"][0], None, False)
    with pytest.warns(sp.ModelWarning, match="extrapolate"):
        assert fit.covariance("g", at={"day": 0}).iloc[0, 0] == pytest.approx(fit.covariance("g").iloc[0, 0])


def test_classes_that_overlap_must_be_named():
    data = records().query("trait == 'fat'").assign(period=lambda frame: (frame["day"] + 30 * frame["herd"]) // 120)
    fit = sp.mmes("y ~ day", GENETIC, BY_PERIOD, data)
    with pytest.raises(ValueError, match="Name period in at"):
        fit.heritability("g", at=AT)
    S = basis(DAYS, 2)
    assert_heritability(fit, lambda G, R: along(S, G) / (along(S, G) + R[1, 1]), at=AT | {"period": 1})


def test_a_maternal_effect_on_one_trait_has_rows_for_that_trait_alone():
    maternal = "vsm(atm(trait, 'milk'), ism(dam))"
    fit = fitted(f"strm(vsm(usm(trait:leg(day, 1)), ism(id)), {maternal}, name='g')", None, True)
    same = (fit.design.records["id"] == fit.design.records["dam"]).mean()
    direct = np.pad(TWO_TRAITS, ((0, 0), (0, 1)))
    dam = np.outer(np.repeat([0, 1], len(DAYS)), np.eye(5)[4])

    def ratio(G, R):
        total = along(direct, G) + along(dam, G) + 2 * same * np.diag(direct @ G @ dam.T) + R[0, 0]
        return np.append(along(direct, G) / total, (along(dam, G) / total)[len(DAYS) :])

    assert_heritability(fit, ratio)


@pytest.mark.parametrize("classes", ["", "dsm(herd), "])
def test_a_log_linear_variance_is_taken_on_the_day_itself(classes):
    fit = fitted(f"{GENETIC} + spl(day, knots=8)", f"vsm({classes}varm(day), ism(units))")
    days = np.unique(fit.design.records["day"])
    herds = np.bincount(fit.design.records["herd"]) / fit.nobs if classes else np.ones(1)

    def ratio(G, spline, R):
        genetic = along(basis(DAYS, 2), G)
        recorded = herds @ np.diag(R).reshape(len(herds), -1)
        return genetic / (genetic + np.exp(np.interp(DAYS, days, np.log(recorded))))

    assert_heritability(fit, ratio)


def test_the_spare_starts_of_log_linear_variances_are_of_a_sane_size():
    random = f"{GENETIC} + spl(day, knots=8)"
    rcov = "vsm(dsm(herd), varm(day), ism(units))"
    assert fitted(f"{random} + vsm(varm(day), ism(dam))", rcov).llf >= fitted(random, rcov).llf - 1e-4
