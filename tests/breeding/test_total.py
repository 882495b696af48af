"""Sums of terms, desired gains and other splits, against the dense formulas."""

from datetime import date
from functools import cache

import numpy as np
import pandas as pd
import pytest
import textbook
import trials
from numpy.testing import assert_allclose
from scipy import linalg

import sommerpy as sp

ENVS = list("abcde")
WEIGHTS = {"a": 0.5, "c": -0.2, "e": 1.0}
W = np.array([0.5, 0, -0.2, 0, 1.0])
LOADINGS = np.array([[1.0, 0], [0.8, 0.5], [0.6, -0.4], [0.9, 0.2], [1.1, -0.3]])
FACTORS = LOADINGS @ LOADINGS.T
SPECIFIC = np.diag([0.2, 0.3, 0.1, 0.4, 0.2])
ONES = np.ones((5, 5))


def data():
    frame = trials.trial()
    return frame[~((frame["env"] == "a") & (frame["id"] == "g03"))]


def fitted(random, covPar):
    return sp.mmes("y ~ env", random, data=data(), context=trials.context(), covPar=covPar)


def dense(G, target):
    """The prediction of a target whose covariance with the cells of env × line is given, and its variance."""
    frame = data()
    Z = np.eye(70)[frame["env"].map(ENVS.index) * 14 + frame["id"].map(trials.LINES.index)]
    P = textbook.projection(Z @ G @ Z.T + np.eye(len(Z)), textbook.indicators(frame["env"]))
    B = target @ Z.T
    return B @ P @ frame["y"], np.diag(B @ P @ B.T)


def kinship():
    return trials.context()["ped"].to_frame().loc[trials.LINES, trials.LINES].to_numpy()


@pytest.mark.parametrize(
    "other, value, sigma",
    [
        ("vsm(ism(id), name='other')", 0.3, 0.3 * ONES),
        ("vsm(ism(env:id), name='other')", 0.3, 0.3 * np.eye(5)),
        ("vsm(ism(id:env), name='other')", 0.3, 0.3 * np.eye(5)),
        ("vsm(dsm(env), ism(id), name='other')", SPECIFIC, SPECIFIC),
        ("vsm(atm(env, c('e', 'b')), ism(id), name='other')", np.diag([0.5, 0.2]), np.diag([0, 0.2, 0, 0, 0.5])),
    ],
)
def test_an_index_of_two_terms_covers_untested_lines_and_cells(other, value, sigma):
    fit = fitted(f"vsm(usm(env), ism(id), Gu=ped, name='additive') + {other}", [FACTORS + SPECIFIC, value, 1.0])
    G = np.kron(FACTORS + SPECIFIC, kinship()) + np.kron(sigma, np.eye(14))
    L = np.kron(W, np.eye(14))
    index, explained = dense(G, L @ G)
    prior = np.diag(L @ G @ L.T)
    table = sp.selection_index(fit, WEIGHTS, term=["additive", "other"]).loc[trials.LINES]
    assert_allclose(table[["index", "reliability"]], np.c_[index, explained / prior], atol=1e-8)
    assert_allclose(table["std_error"] ** 2, prior - explained, atol=1e-8)
    some = sp.selection_index(fit, WEIGHTS, term=["other", "additive"], candidates=["g13", "g03"])
    assert_allclose(some.drop(columns="rank"), table.loc[some.index].drop(columns="rank"), atol=1e-8)


def test_two_main_effects_need_no_weights():
    fit = fitted("vsm(ism(id), Gu=ped) + id", [0.7, 0.3, 1.0])
    G = np.kron(ONES, 0.7 * kinship() + 0.3 * np.eye(14))
    assert_allclose(sp.selection_index(fit, term=[0, 1]).loc[trials.LINES, "index"], dense(G, G[:14])[0], atol=1e-8)


@pytest.mark.parametrize("shape", ["vsm(dsm(env), ism(id), Gu=ped)", "vsm(dsm(env), ism(id))"])
def test_by_default_an_interaction_comes_with_its_main_effect(shape):
    fit = fitted(f"{shape} + vsm(ism(id), Gu=ped) + col", [SPECIFIC, 0.7, 0.1, 1.0])
    pd.testing.assert_frame_equal(sp.selection_index(fit, WEIGHTS), sp.selection_index(fit, WEIGHTS, [0, 1]))


def test_by_default_loadings_come_with_their_main_effect():
    random = "vsm(ism(id), Gu=G) + vsm(rrm(env, k=1), ism(id), Gu=G) + vsm(dsm(env), ism(id), Gu=G)"
    markers = sp.datasets.load("simulated_markers")
    fit = sp.mmes("yield ~ env", random, data=sp.datasets.load("simulated_met"), context={"G": sp.A_mat(markers)})
    pd.testing.assert_frame_equal(sp.factor_selection(fit), sp.factor_selection(fit, [0, 1], reliability=False))


@pytest.mark.parametrize("order", [1, -1])
def test_additive_and_other_effects_are_not_summed_unasked(order):
    terms = ["vsm(usm(env), ism(id), Gu=ped)", "vsm(usm(env), ism(id))"][::order]
    with pytest.raises(ValueError, match="Name one"):
        sp.selection_index(fitted(" + ".join(terms), [FACTORS + SPECIFIC, FACTORS + SPECIFIC, 1.0]), WEIGHTS)


TRAITS = np.array([[1.0, 0.4], [0.4, 0.8]])


@pytest.mark.parametrize(
    "other, value, sigma",
    [
        ("vsm(usm(rep), ism(env:id))", TRAITS / 2, np.kron(TRAITS / 2, np.eye(5))),
        ("vsm(ism(env), usm(rep), ism(id))", np.kron(np.eye(5), TRAITS / 2), np.kron(TRAITS / 2, np.eye(5))),
        ("vsm(dsm(env), ism(id))", SPECIFIC, np.kron(np.ones((2, 2)), SPECIFIC)),
        ("id:env", 0.3, np.kron(np.ones((2, 2)), 0.3 * np.eye(5))),
        ("env:id:rep", 0.3, 0.3 * np.eye(10)),
    ],
)
def test_a_term_counts_at_every_level_of_a_factor_that_it_lacks(other, value, sigma):
    """The replicates stand for two traits."""
    frame = data()
    fit = fitted(f"vsm(usm(rep), ism(id), Gu=ped) + {other}", [TRAITS, value, 1.0])
    rep, (one, two) = pd.factorize(frame["rep"], sort=True)
    G = np.kron(np.kron(TRAITS, ONES), kinship()) + np.kron(sigma, np.eye(14))
    Z = np.eye(140)[rep * 70 + frame["env"].map(ENVS.index) * 14 + frame["id"].map(trials.LINES.index)]
    P = textbook.projection(Z @ G @ Z.T + np.eye(len(Z)), textbook.indicators(frame["env"]))
    L = np.kron([1, 0, 2, 0, 0, 0, 0, -0.5, 0, 0], np.eye(14))
    B = L @ G @ Z.T
    weights = {f"{one}:a": 1, f"{one}:c": 2, f"{two}:c": -0.5}
    table = sp.selection_index(fit, weights, [0, 1]).loc[trials.LINES]
    assert_allclose(table["index"], B @ P @ frame["y"], atol=1e-8)
    assert_allclose(table["std_error"] ** 2, np.diag(L @ G @ L.T - B @ P @ B.T), atol=1e-8)


def test_a_main_effect_counts_on_every_day_and_in_no_coefficient():
    fit = fitted("vsm(usm(leg(x, 1)), ism(id), Gu=ped) + id", [TRAITS, 0.3, 1.0])
    at = {"x": [-0.5, 0, 0.4]}
    expected = sp.selection_index(fit, term=0, at=at)["index"].add(3 * fit.blups[1]["effect"], fill_value=0)
    assert_allclose(sp.selection_index(fit, term=[0, 1], at=at)["index"][expected.index], expected)
    with pytest.raises(ValueError, match="different kinds"):
        sp.selection_index(fit, {"leg0": 1, "leg1": 1}, [0, 1])


def test_family_3_is_not_line_3_but_a_copy_of_the_ids_is():
    frame = data().assign(id=lambda t: t["id"].map(trials.LINES.index))
    frame = frame.assign(family=frame["id"] // 3, copy=frame["id"].astype(str))
    fit = sp.mmes("y ~ env", "vsm(dsm(env), ism(id)) + family + copy", data=frame, covPar=[SPECIFIC, 0.3, 0.3, 1.0])
    with pytest.raises(ValueError, match="not over the same candidates"):
        sp.selection_index(fit, WEIGHTS, ["id", "family"])
    expected = fit.blups["id"] @ W + W.sum() * fit.blups["copy"]["effect"].rename(int)
    assert_allclose(sp.selection_index(fit, WEIGHTS, ["id", "copy"])["index"].rename(int)[expected.index], expected)


def test_a_factor_summary_of_a_main_effect_and_its_interaction():
    model = sp.MixedModel.from_formula(
        "y ~ env", data(), "id + vsm(fam(env, k=2), ism(id), Gu=ped)", context=trials.context()
    )
    values = model.vcParams.assign(value=lambda t: t["start"] * np.linspace(0.6, 1.5, len(t)))
    fit = model.fit(covPar=values.assign(value=np.r_[values["value"][:-1], 1.0]))
    Lambda = fit.loadings().loadings.to_numpy()
    main = fit.covariance(0).iloc[0, 0] * ONES
    A = kinship()
    common = np.kron(Lambda @ Lambda.T, A) + np.kron(main, np.eye(14))
    G = np.kron(fit.covariance(1), A) + np.kron(main, np.eye(14))
    axis = np.abs(linalg.eigh(Lambda @ Lambda.T * A.diagonal().mean() + main)[1][:, -1])
    L = np.kron(axis * axis.mean(), np.eye(14))
    performance, explained = dense(G, L @ common)
    rest = dense(G, np.kron(np.eye(5) - np.outer(axis, axis), np.eye(14)) @ common)[0].reshape(5, 14)
    table = sp.factor_selection(fit, term=[0, 1]).loc[trials.LINES]
    assert_allclose(table["performance"], performance, atol=1e-8)
    assert_allclose(table["rmsd"], np.sqrt(np.mean(rest**2, axis=0)), atol=1e-8)
    assert_allclose(table["reliability"], explained / np.diag(L @ common @ L.T), atol=1e-8)


@cache
def lines():
    rng = np.random.default_rng(0)
    genetic = np.array([[1.0, -15, 0.3], [-15, 900, 6], [0.3, 6, 1]])
    values = rng.multivariate_normal(np.zeros(3), genetic, 20_000)
    wide = pd.DataFrame(values + rng.normal(size=values.shape) * [2, 20, 1], columns=list("abc"))
    long = sp.stackTraits(wide, list("abc"), record="id")
    terms = "vsm(usm(trait), ism(id))", "vsm(dsm(trait), ism(units))"
    return sp.mmes("value ~ trait", *terms, data=long, covPar=[genetic, np.diag([4.0, 400, 1])]), values


@pytest.mark.parametrize("index", [{"gains": {"a": 1, "b": 10}}, {"gains": {"c": 1, "b": 0}}, {"weights": {"a": 1}}])
def test_the_selected_gain_what_was_expected(index):
    fit, values = lines()
    response = sp.selection_response(fit, **index, selected=0.25)["response"]
    best = sp.selection_index(fit, **index, reliability=False).index[:5000]
    assert (np.abs(values[best].mean(axis=0) - values.mean(axis=0) - response) < 4 * values.std(axis=0) / 70).all()
    for trait, gain in list(index.get("gains", {}).items())[1:]:
        assert response[trait] / response[next(iter(index["gains"]))] == pytest.approx(gain, abs=1e-8)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"term": [0, 0]}, "each once"),
        ({"term": [0, 1]}, "not over the same candidates"),
        ({"term": 0, "gains": dict.fromkeys("abc", 1), "weights": None}, "do not vary apart"),
        ({"term": 0, "gains": {"a": 1}}, "Keep one"),
    ],
)
def test_refusals(arguments, message):
    fit = fitted("vsm(usm(env), ism(id)) + col", [FACTORS, 1.0, 1.0])
    with pytest.raises(ValueError, match=message):
        sp.selection_index(fit, **{"weights": WEIGHTS} | arguments)


# Splits


def by_hand(fit, frame, train, test):
    part = sp.mmes("y ~ x", "vsm(ism(id), Gu=ped) + env:rep", data=frame[train], context=trials.context(), covPar=fit)
    return part.predict(frame[test])


@cache
def whole():
    frame = trials.trial()
    frame = frame.assign(y=frame["y"].mask(frame["x"] > 1.8), year=frame["env"].map(ENVS.index) * 3 + 2010)
    return frame, sp.mmes("y ~ x", "vsm(ism(id), Gu=ped) + env:rep", data=frame, context=trials.context())


def test_a_split_of_ones_own_learns_from_its_training_records_alone():
    frame, fit = whole()
    train = frame["year"] < 2015
    test = (frame["year"] == 2022) & frame["y"].notna()
    found = sp.cross_validate(fit, train=train.sort_index(), test=test.to_numpy())
    expected = by_hand(fit, frame, train, test)
    assert_allclose(found.table["predicted"], expected, atol=1e-8)
    assert found.table.index.equals(expected.index) and (found.scores["records"] == test.sum()).all()
    assert list(found.scores_by("env").index) == ["e"]
    X = np.c_[np.ones(test.sum()), frame["x"][test]]
    net = np.c_[frame["y"][test], expected] - X @ np.linalg.lstsq(X, np.c_[frame["y"][test], expected], rcond=None)[0]
    assert found.accuracy == pytest.approx(np.corrcoef(net.T)[0, 1])


@pytest.mark.parametrize("as_dates", [False, True])
def test_forward_by_year(as_dates):
    frame, fit = whole()
    forward = pd.to_datetime(frame["year"].astype(str), format="%Y") if as_dates else "year"
    table = sp.cross_validate(fit, forward=forward).table
    known = frame["y"].notna()
    expected = [by_hand(fit, frame, frame["year"] < y, known & (frame["year"] == y)) for y in range(2013, 2023, 3)]
    assert_allclose(table["predicted"].sort_index(), pd.concat(expected).sort_index(), atol=1e-8)
    assert table["fold"].nunique() == 4


def test_repeats_average_different_deals():
    _, fit = whole()
    found = sp.cross_validate(fit, folds=3, by="id", repeats=4, seed=2)
    assert found.repeats["accuracy"].nunique() == 4 and len(found.table) == 4 * fit.nobs
    assert found.accuracy == pytest.approx(found.repeats["accuracy"].mean())
    assert found.repeats["accuracy"][0] == sp.cross_validate(fit, folds=3, by="id", seed=2).accuracy
    assert list(found.scores_by("env").index) == ENVS and "4 repeats" in repr(found)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"forward": "env"}, "known order"),
        ({"train": "year"}, "True or False"),
        ({"train": np.ones(106, bool), "test": np.ones(106, bool)}, "both train and test"),
        ({"forward": "year", "folds": 3}, "only one of these"),
        ({"repeats": 3}, "only random folds"),
    ],
)
def test_splits_that_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        sp.cross_validate(whole()[1], **arguments)


@pytest.mark.parametrize(
    "spell",
    [
        lambda year: (year - 2005).astype(str),
        lambda year: year.map(lambda y: date(y, 5, 1)),
        lambda year: year.astype(pd.CategoricalDtype([2016, 2010, 2022, 2019, 2013])),
    ],
)
def test_years_may_be_spelt_in_other_ways(spell):
    frame, fit = whole()
    found, expected = (sp.cross_validate(fit, forward=years).table for years in (spell(frame["year"]), "year"))
    assert_allclose(found["predicted"], expected["predicted"])


def test_scores_by_family_do_not_see_the_test_records():
    frame, fit = whole()
    family = frame["id"] < "g06"
    split = sp.cross_validate(fit, test=frame["year"] > 2016)
    table = split.table.join(frame["x"]).assign(family=family)
    X = np.c_[pd.get_dummies(table["family"], dtype=float), table["x"]]
    scored = table[["observed", "random"]]
    net = scored - X @ np.linalg.lstsq(X, scored)[0]
    expected = [part["observed"].corr(part["random"]) for _, part in net.groupby(table["family"])]
    assert_allclose(split.scores_by(family)["accuracy"], expected)


def test_refits_start_once_the_variance_of_years_can_be_estimated():
    frame, _ = whole()
    model = "y ~ 1", "vsm(ism(id), Gu=ped) + year"
    fit = sp.mmes(*model, data=frame, context=trials.context())
    with pytest.warns(sp.ModelWarning, match="start at 2016"):
        found = sp.cross_validate(fit, forward="year", refit=True)
    assert list(found.scores_by("year").index) == [2016, 2019, 2022] and "3 folds" in repr(found)
    last = found.table.query("fold == 2022")
    earlier = sp.mmes(*model, data=frame.query("year < 2022"), context=trials.context())
    assert_allclose(last["random"], earlier.blups["id"].loc[frame["id"][last.index], "effect"], atol=1e-4)
