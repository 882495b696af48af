"""A column's place in the model decides whether it is a factor. Its values never do."""

import warnings

import numpy as np
import pandas as pd
import pytest
import textbook

import sommerpy as sp

pytestmark = pytest.mark.filterwarnings("error::sommerpy.ModelWarning")


@pytest.fixture
def data():
    rng = np.random.default_rng(4)
    names = ["block", "water", "variety"]
    frame = pd.MultiIndex.from_product([range(1, 7), [0.5, 1.0, 2.5], list("pqrs")], names=names).to_frame(index=False)
    frame["row"], frame["col"] = np.divmod(np.arange(72), 8)
    return frame.assign(y=rng.normal(size=72) + rng.normal(size=18).repeat(4), x=rng.normal(size=72))


def model(data, fixed="y ~ 1", random=None, rcov=None):
    return sp.MixedModel.from_formula(fixed, data, random, rcov)


def test_whole_plots_with_fractional_labels_match_the_textbook(data):
    fit = model(data, "y ~ C(water)", "block + block:water").fit(covPar=[0.5, 2.0, 1.0])
    B, P = textbook.indicators(data["block"]), textbook.indicators(data.index // 4)
    V = 0.5 * B @ B.T + 2 * P @ P.T + np.eye(72)
    assert fit.llf == pytest.approx(
        textbook.log_likelihood(data["y"].to_numpy(), textbook.indicators(data["water"]), V)
    )


@pytest.mark.parametrize(
    ("random", "rcov"),
    [
        ("water", None),
        ("vsm(dsm(variety), ism(water))", None),
        ("vsm(dsm(water), ism(block))", None),
        ("vsm(usm(water), ism(block))", None),
        ("vsm(fam(water), ism(block))", None),
        ("vsm(csm(water), ism(block))", None),
        ("water + block:water", None),
        ("block:water", "vsm(dsm(water), ism(units))"),
        ("block:water", "dsumm(units, by=water)"),
        (None, "vsm(ism(water), usm(variety), ism(block))"),
        (None, "vsm(usm(variety), ism(block:water))"),
    ],
)
def test_fractions_whole_numbers_and_text_give_one_model(data, random, rcov):
    labels = data["water"], 2 * data["water"], data["water"].astype(str) + " l"
    first, *others = (model(data.assign(water=water), "y ~ 1", random, rcov).design.problem() for water in labels)
    for other in others:
        for term, same in zip(first.terms, other.terms, strict=True):
            np.testing.assert_array_equal(term.Z.toarray(), same.Z.toarray())


def test_fractional_ids_meet_their_relationship_and_new_data(data):
    K = sp.covariance(np.eye(4) + 1, labels=["0.5", "1", "2.5", "3.5"])
    fit = sp.mmes("y ~ 1", "vsm(ism(water), Gu=K)", data=data, context={"K": K}, covPar=[1, 1])
    expected = fit.params.item() + fit.blups["water"].loc[["3.5", "0.5"], "effect"]
    np.testing.assert_allclose(fit.predict(pd.DataFrame({"water": [3.5, 0.5]})), expected)


@pytest.mark.parametrize(
    ("fixed", "random", "name"),
    [
        ("y ~ 1", "block:{}", "water"),
        ("y ~ I(water) + C(water > 1)", "vsm(dsm(variety), ism({}:block))", "water"),
        ("y ~ C(water)", "vsm(ism({}), ism(block))", "water"),
        ("y ~ 1", "vsm(ism({}), ism(variety))", "block"),
    ],
)
def test_an_open_place_is_refused_and_both_remedies_work(data, fixed, random, name):
    with pytest.raises(ValueError, match=rf"C\({name}\).*cbind\({name}\)"):
        model(data, fixed, random.format(name))
    factor, slope = (model(data, fixed, random.format(f"{call}({name})")).design for call in ("C", "cbind"))
    assert set(factor.random[0].Z.data) == {1.0}
    np.testing.assert_allclose(slope.random[0].Z.sum(axis=1), data[name])


@pytest.mark.parametrize(
    ("random", "values"), [("vsm(ism(x), ism(block))", "x"), ("vsm(ism(cbind(x:row)), ism(block))", "x * row")]
)
def test_slopes(data, random, values):
    np.testing.assert_allclose(model(data, random=random).design.random[0].Z.sum(axis=1), data.eval(values))


@pytest.mark.parametrize("random", ["{}", "vsm(usm({}), ism(block))"])
def test_a_measurement_is_no_factor(data, random):
    with pytest.raises(ValueError, match=r"different value in every record.*cbind\(x\)"):
        model(data, random=random.format("x"))
    assert model(data, random=random.format("cbind(x)")).design.random[0].shape[0] == 1


def test_covm_with_a_slope_on_whole_numbers(data):
    with pytest.raises(ValueError, match=r"write ism\(cbind\(col\)\)"):
        model(data, random="covm(block, vsm(ism(col), ism(block)))")
    known = [[[2, 0.1], [0.1, 0.05]], 1]
    joint, regression = (
        model(data, random=random).fit(covPar=known)
        for random in ("covm(block, vsm(ism(cbind(col)), ism(block)))", "vsm(usm(cbind(1, col)), ism(block))")
    )
    assert joint.llf == pytest.approx(regression.llf)


@pytest.mark.parametrize(
    ("random", "rcov"),
    [
        ("block:variety", None),
        ("vsm(usm(block), ism(variety))", None),
        (None, "vsm(dsm(block), ar1m(row), ar1m(col))"),
        (None, "dsumm(units, by=block)"),
    ],
)
def test_a_fixed_slope_on_a_plain_grouping_warns_until_it_is_spelt_out(data, random, rcov):
    with pytest.warns(sp.ModelWarning, match=r"slope on 'block'.*C\(block\).*I\(block\)"):
        assert model(data, "y ~ block", random, rcov).design.fixed.names == ("Intercept", "block")
    for fixed in ("y ~ C(block)", "y ~ I(block)", "y ~ block + I(block^2)"):
        assert not model(data, fixed, random, rcov).design.notes
    assert not model(data[data["block"] < 3], "y ~ block", random, rcov).design.notes


@pytest.mark.parametrize(
    ("fixed", "random", "rcov"),
    [
        ("y ~ row + col", "row + col", "vsm(ar1m(row), ar1m(col))"),
        ("y ~ col", None, "vsm(ism(col), ar1m(row))"),
        ("y ~ row", None, "vsm(ar1m(col), ism(row))"),
        ("y ~ water", None, "vsm(usm(water), ism(block:variety))"),
        ("y ~ water", "vsm(usm(cbind(1, water)), ism(block))", None),
    ],
)
def test_textbook_trends_are_no_slips(data, fixed, random, rcov):
    assert not model(data, fixed, random, rcov).design.notes


DAYS = np.tile([0, 3, 10, 31, 45, 70], 12)
MORNINGS = pd.Series(pd.Timestamp("2023-12-20 06:00") + pd.to_timedelta(DAYS, "D"))


@pytest.mark.parametrize("random", ["vsm(dsm(leg(t, 2)), ism(block))", "vsm(metricm(t))", "cbind(t):block"])
@pytest.mark.parametrize(
    ("times", "first"),
    [
        (MORNINGS, 19711.25),
        (MORNINGS.dt.date, 19711),
        (MORNINGS.dt.date.astype("date32[pyarrow]"), 19711),
        (MORNINGS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"), 19711.25),
        (MORNINGS.dt.to_period("D"), 19711),
        (MORNINGS - MORNINGS[0], 0),
    ],
    ids=["times", "dates", "arrow", "zoned", "periods", "durations"],
)
def test_dates_are_days(data, random, times, first):
    dated, counted = (data.assign(t=t.mask(data.index == 5)) for t in (times, pd.Series(first + DAYS)))
    with warnings.catch_warnings(action="ignore", category=sp.ModelWarning):  # of the row without a date
        models = [model(frame, random=random) for frame in (dated, counted)]
    found, expected = (one.fit(covPar=one.vcParams.assign(value=one.vcParams["start"])) for one in models)
    assert found.nobs == 71 and found.llf == pytest.approx(expected.llf)
    np.testing.assert_allclose(found.predict(dated[:5]), expected.predict(counted[:5]))


def test_means_at_a_date(data):
    fit = model(data.assign(t=MORNINGS), random="vsm(dsm(leg(t, 1)), ism(block))").fit(covPar=[[1, 1], 1])
    means = fit.means("block", levels={"t": MORNINGS[2]}).table["estimate"]
    np.testing.assert_allclose(means, fit.predict(pd.DataFrame({"block": means.index, "t": MORNINGS[2]})))
