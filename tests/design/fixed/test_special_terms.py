"""`at`, `overlay`, `leg` and `offset` in the fixed formula, against columns made by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest
import textbook
from numpy.polynomial.legendre import legvander
from numpy.testing import assert_allclose
from statsmodels.genmod import families
from textbook import indicators

import sommerpy as sp

pytestmark = pytest.mark.filterwarnings("error::sommerpy.ModelWarning")
SITES = ["S1", "S2", "S3"]
PARENTS = list("pqrst")
FARMS = {"S1": list("abc"), "S2": list("bcde"), "S3": list("aef")}


@pytest.fixture
def data():
    rng, n = np.random.default_rng(3), 150
    site = rng.choice(SITES, n)
    pairs = np.sort([rng.choice(PARENTS, 2, replace=False) for _ in site])
    frame = pd.DataFrame({"site": site, "female": pairs[:, 0], "male": pairs[:, 1], "id": rng.integers(0, 12, n)})
    frame["farm"] = [rng.choice(FARMS[name]) for name in site]
    frame["sex"] = rng.choice(["f", "m"], n)
    frame["x"] = rng.normal(size=n)
    frame["day"] = rng.uniform(20, 280, n) - 10 * (site == "S3")
    frame["area"] = rng.uniform(1, 3, n)
    frame["y"] = rng.normal(size=12)[frame["id"]] + frame["x"] + rng.normal(size=n)
    frame["count"] = rng.poisson(frame["area"] * np.exp(0.5 + rng.normal(size=12)[frame["id"]] / 2))
    return frame.set_axis(rng.permutation(n))


def fit(fixed, data, random="id", covPar=(0.7, 1.3), **options):
    return sp.mmes(fixed, random, data=data, context={"sites": SITES, "ends": [0, 5, 305]}, covPar=covPar, **options)


def within(data, *sites, of):
    return np.column_stack([data[["site"]].eq(site).to_numpy() * np.c_[of] for site in sites])


def parents(data, weights=(1, 1)):
    return sum(w * (data[[name]].to_numpy() == PARENTS) for w, name in zip(weights, ["female", "male"]))


def legendre(x, n, low=5, high=305):
    return legvander(2 * (np.asarray(x) - low) / (high - low) - 1, n) * np.sqrt(np.arange(n + 1) + 0.5)


def independent(X):
    kept = []
    for j in range(X.shape[1]):
        if np.linalg.matrix_rank(X[:, [*kept, j]]) > len(kept):
            kept.append(j)
    return X[:, kept]


def covariance(data):
    Z = indicators(data["id"])
    return 0.7 * Z @ Z.T + 1.3 * np.eye(len(data))


# What follows "y ~ site + ", and its columns.
TERMS = {
    "at(site, c('S1', 'S2')):farm": lambda d: within(d, "S1", "S2", of=indicators(d["farm"])),
    "C(farm, Sum):at(site, sites[-1])": lambda d: within(d, "S2", "S3", of=indicators(d["farm"])),
    "at(site):farm": lambda d: within(d, *SITES, of=indicators(d["farm"])),
    "at(site, 'S1'):x": lambda d: within(d, "S1", of=d["x"]),
    "x + at(site, levs=sites[1:2]):x": lambda d: np.c_[d["x"], within(d, "S1", "S2", of=d["x"])],
    "farm + at(site, 'S2'):farm": lambda d: np.c_[indicators(d["farm"]), within(d, "S2", of=indicators(d["farm"]))],
    "at(site, 'S1'):farm + at(site, 'S3'):farm": lambda d: within(d, "S1", "S3", of=indicators(d["farm"])),
    "at(site, 'S1'):(farm * sex)": lambda d: within(d, "S1", of=indicators(d["farm"] + d["sex"])),
    "at(site, 'S1'):at(sex, 'm'):x": lambda d: within(d, "S1", of=d["x"] * (d["sex"] == "m")),
    "at(site:sex, 'S1:m'):x": lambda d: within(d, "S1", of=d["x"] * (d["sex"] == "m")),
    "at(sex, 'm')": lambda d: indicators(d["sex"]),
    "at(site, 'S2'):poly(x, 2)": lambda d: within(d, "S2", of=np.c_[d["x"], d["x"] ** 2]),
    "overlay(female, male)": parents,
    "overlay(female, male, rlist=c(1, -1))": lambda d: parents(d, (1, -1)),
    "site:overlay(female, male)": lambda d: within(d, *SITES, of=parents(d)),
    "at(site, 'S3'):overlay(female, male)": lambda d: within(d, "S3", of=parents(d)),
    "leg(day, 2, range=c(5, 305))": lambda d: legendre(d["day"], 2),
    "site:leg(day, 2, range=ends[2:3])": lambda d: within(d, *SITES, of=legendre(d["day"], 2)),
    "at(site, 'S1'):leg(day, 2)": lambda d: within(d, "S1", of=legendre(d["day"], 2)),
}


@pytest.mark.parametrize("term", TERMS)
def test_a_term_is_its_columns_in_every_use(data, term, tmp_path):
    found = fit(f"y ~ site + {term} + offset(log(area))", data, reml=False)
    sites = indicators(data["site"])
    X = independent(np.c_[sites, TERMS[term](data)])
    V = covariance(data)
    y = (data["y"] - np.log(data["area"])).to_numpy()
    P = textbook.projection(V, X)
    assert found.llf == pytest.approx(textbook.log_likelihood(y, X, V, reml=False), rel=1e-10)

    table = found.wald().drop(["Intercept", "site"])
    assert table["Df"].sum() == X.shape[1] - 3
    assert table["Wald"].sum() == pytest.approx(y @ (textbook.projection(V, sites) - P) @ y)

    left_out = sp.cross_validate(found).table
    assert_allclose(left_out["residual"], P @ y / np.diag(P), atol=1e-8)

    found.save(tmp_path / "fit")
    expected = data["y"] - 1.3 * P @ y
    for copy in (found, sp.load(tmp_path / "fit"), pickle.loads(pickle.dumps(found))):
        assert_allclose(copy.predict(data[::-7]), expected[::-7])
        assert_allclose(copy.predict(data[:1]), expected[:1])


def test_factors_have_the_levels_that_their_term_reaches(data):
    names = fit("y ~ site + at(site, 'S1'):farm + at(site, 'S3'):farm + overlay(female, male)", data).design.fixed
    assert names.aliased == ()
    assert names.names[3:] == (
        *(f"overlay(female, male)[T.{parent}]" for parent in "qrst"),
        *(f"at(site, 'S1')[S1]:farm[T.{farm}]" for farm in "bc"),
        *(f"at(site, 'S3')[S3]:farm[T.{farm}]" for farm in "ef"),
    )


def blanked(data, *names, outside=("S3",)):
    return data.assign(**{name: data[name].where(~data["site"].isin(outside)) for name in names})


def test_a_gap_drops_only_the_records_that_need_the_value(data):
    formula = "y ~ site + at(site, sites[1:2]):(farm + log(area))"
    gappy = blanked(data, "farm", "area")
    assert fit(formula, gappy, naMethodX="fail").llf == pytest.approx(fit(formula, data).llf)
    gappy.loc[gappy.index[gappy["site"] == "S1"][:2], "farm"] = None
    with pytest.warns(sp.ModelWarning, match="farm is missing in 2"):
        assert fit(formula, gappy).nobs == 148
    for other, options in [(" + area", {}), ("", {"offset": "area"}), ("", {"naMethodX": "complete"})]:
        with pytest.warns(sp.ModelWarning, match="are left out"):
            assert fit(formula + other, blanked(data, "area"), **options).nobs == (data["site"] != "S3").sum()


def test_new_rows_need_a_known_level_only_where_the_term_reaches(data):
    found = fit("y ~ site + at(site, 'S1'):farm + at(site, 'S1'):log(area)", data)
    new = pd.DataFrame({"site": [*["S2"] * 3, *["S1"] * 3], "farm": ["a", "z", None, "a", "f", None], "id": 1})
    new["area"] = [1, -1, None, 1, 1, 1]
    with pytest.warns(sp.ModelWarning, match="2 of the 6"):
        predicted = found.get_prediction(new)
    assert list(predicted.reasons) == [*[None] * 4, "unseen level 'f' of farm", "missing value of farm"]
    assert_allclose(predicted.predicted_mean[:3], found.predict(new[:1])[0])


@pytest.mark.parametrize(
    ("term", "message"),
    [("at(site, 'S4'):x", r"without a record \('S4'\)"), ("at(site, 'S1'):at(farm, 'f')", "No record is at all")],
)
def test_levels_without_a_record_are_refused(data, term, message):
    with pytest.raises(ValueError, match=message):
        fit(f"y ~ {term}", data)


def test_a_fold_may_hold_all_that_a_term_reaches(data):
    by_hand = data.assign(slope=data["x"] * (data["site"] == "S1"))
    found, expected = (
        sp.cross_validate(sp.mmes(f"y ~ {term}", "id", "vsm(dsm(site), ism(units))", by_hand), by="site", refit=True)
        for term in ("at(site, 'S1'):x", "slope")
    )
    assert_allclose(found.table["predicted"], expected.table["predicted"], atol=1e-6)


def test_conditional_tests_adjust_one_site_for_another(data):
    by_hand = data.assign(a=data["x"] * (data["site"] == "S1"), b=data["x"] * (data["site"] == "S2"))
    found, expected = (
        fit(f"y ~ site + {terms}", by_hand).wald(ssType="conditional")[2:]
        for terms in ("at(site, 'S1'):x + at(site, 'S2'):x", "a + b")
    )
    assert_allclose(found, expected)


def mean_prediction(found, **columns):
    rows = pd.MultiIndex.from_product(columns.values(), names=list(columns)).to_frame(index=False)
    return found.predict(rows, random=False).mean()


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("random", ["id", "vsm(atm(site, 'S1'), ism(farm:sex))"])
@pytest.mark.parametrize(
    ("terms", "outside"),
    [
        ("at(site, 'S1'):(farm + x)", ["S2", "S3"]),
        ("at(site, c('S1', 'S2')):(farm + x)", ["S3"]),
        ("at(site, 'S1'):(farm + x) + at(site, 'S2'):(farm + x)", ["S3"]),
    ],
)
def test_means_average_over_the_levels_that_each_site_has(data, terms, outside, random, gaps):
    found = fit(f"y ~ site + sex + {terms}", blanked(data, "farm", "x", outside=outside) if gaps else data, random)
    x = [data["x"][~data["site"].isin(outside)].mean()]
    expected = [mean_prediction(found, site=[site], sex=["f", "m"], farm=FARMS[site], x=x) for site in SITES]
    without_random = {0: (False, False)}
    assert_allclose(found.means("site", Dtable=without_random).table["estimate"], expected)
    assert found.means("sex", Dtable=without_random).table["estimate"].mean() == pytest.approx(np.mean(expected))
    chosen = found.means("site", levels={"farm": "b", "x": 2}, Dtable=without_random).table["estimate"]
    assert_allclose(chosen, [mean_prediction(found, site=[site], sex=["f", "m"], farm=["b"], x=[2]) for site in SITES])


@pytest.mark.parametrize("gaps", [False, True])
def test_means_of_a_factor_of_one_site_are_those_at_that_site(data, gaps):
    found = fit("y ~ site + at(site, 'S1'):farm", blanked(data, "farm") if gaps else data)
    expected = {farm: mean_prediction(found, site=["S1"], farm=[farm]) for farm in FARMS["S1"]}
    assert found.means("farm").table["estimate"].to_dict() == pytest.approx(expected)


def test_fixed_checks_and_random_entries_share_a_table_of_means(data):
    data = data.assign(kind=np.where(data["id"] < 3, "check", "entry"))
    found = fit("y ~ kind + at(kind, 'check'):C(id)", data, "vsm(atm(kind, 'entry'), ism(id))")
    assert_allclose(found.means("id").table["estimate"], found.fittedvalues.groupby(data["id"]).mean())


@pytest.mark.parametrize("random", ["id", "female:male"])
def test_means_of_parents(data, random):
    found = fit("y ~ site + overlay(female, male)", data, random)
    means = found.means("female", levels={"female": PARENTS}).table["estimate"]
    assert_allclose(means, [mean_prediction(found, site=SITES, female=[p], male=PARENTS[1:]) for p in PARENTS])
    overall = mean_prediction(found, site=SITES, female=PARENTS[:-1], male=PARENTS[1:])
    assert found.means("site").table["estimate"].mean() == pytest.approx(overall)
    with pytest.warns(sp.ModelWarning, match="unseen level 'z' of overlay"):
        assert found.predict(data[:1].assign(male="z")).isna().all()


@pytest.mark.parametrize(("response", "family"), [("y", None), ("count", families.Poisson())])
def test_an_offset_in_the_formula_is_the_argument(data, response, family, tmp_path):
    data = data.assign(total=np.log(data["area"]) + data["x"] / 5, tenth=data["x"] / 10)
    options = {"family": family, "covPar": None}
    found = fit(f"{response} ~ site + offset(log(area)) + offset(x / 10)", data, offset="tenth", **options)
    expected = fit(f"{response} ~ site", data, offset="total", **options)
    assert_allclose(found.params, expected.params, rtol=1e-7)
    found.save(tmp_path / "fit")
    new = data[:5].assign(area=2 * data["area"], total=data["total"] + np.log(2))
    assert_allclose(sp.load(tmp_path / "fit").predict(new), expected.predict(new), rtol=1e-7)
    for levels, total in [({}, np.log(data["area"].mean())), ({"area": 1}, 0)]:
        reference = expected.means("site", levels={"total": total + data["x"].mean() / 5})
        assert_allclose(found.means("site", levels=levels).table, reference.table, rtol=1e-5)
    assert_allclose(*(own.means("site", observed=True).table for own in (found, expected)), rtol=1e-5)
    with pytest.raises(ValueError, match="needs 'area'"):
        found.predict(new.drop(columns="area"))
    with pytest.warns(sp.ModelWarning, match="missing value of area"):
        assert found.predict(new.assign(area=np.nan)).isna().all()


def test_leg_keeps_one_range_in_both_formulas(data, tmp_path):
    for setting, span in [(", range=c(5, 305)", (5, 305)), ("", (data["day"].min(), data["day"].max()))]:
        basis = f"leg(day, 1{setting})"
        found = fit(f"y ~ 0 + at(site, 'S1'):{basis}", data, f"vsm(ism({basis}), ism(id))")
        B = legendre(data["day"], 1, *span)
        X = within(data, "S1", of=B)
        V = 0.7 * (B @ B.T) * (data[["id"]].to_numpy() == data["id"].to_numpy()) + 1.3 * np.eye(150)
        assert found.llf == pytest.approx(textbook.log_likelihood(data["y"].to_numpy(), X, V))
        found.save(tmp_path / "fit")
        new = pd.DataFrame({"site": "S1", "day": [5.0, 400.0]})
        expected = legendre(new["day"], 1, *span) @ found.params.to_numpy()
        assert_allclose(sp.load(tmp_path / "fit").predict(new, random=False), expected)
        assert_allclose(
            found.means("day", levels={"day": [5, 400], "site": "S1"}, Dtable={0: (False, False)}).table["estimate"],
            expected,
        )


def test_indexing_in_a_random_term(data, tmp_path):
    sites = data["site"].sort_values().unique()
    found, expected = (
        sp.mmes("y ~ site", f"vsm(atm(site, levs={levs}), ism(id))", data=data, context={"sites": sites})
        for levs in ("sites[2:3]", "c('S2', 'S3')")
    )
    found.save(tmp_path / "fit")
    assert_allclose(sp.load(tmp_path / "fit").predict(data), expected.fittedvalues)


@pytest.mark.parametrize("name", ["at", "overlay", "offset"])
def test_the_callers_function_comes_first(data, name):
    found = sp.MixedModel.from_formula(f"y ~ 0 + {name}(x)", data, context={name: np.square}).design
    assert found.offset is None
    assert_allclose(found.fixed.X.toarray()[:, 0], data["x"] ** 2)
