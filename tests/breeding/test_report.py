"""The table of trials against the analysis of variance, the trend against its parts, and the summary's loadings."""

import numpy as np
import pandas as pd
import pytest

import sommerpy as sp

TRIALS = sp.datasets.load("simulated_met")
WHEAT = sp.datasets.load("wheat")


@pytest.mark.parametrize("random", [True, False])
def test_summary_of_complete_blocks_is_the_analysis_of_variance(random):
    rng = np.random.default_rng(0)
    data = pd.MultiIndex.from_product([["A", "B"], range(3), range(20)], names=["env", "rep", "id"]).to_frame(False)
    data["y"] = 50 + rng.normal(0, 3, 20)[data["id"]] + rng.normal(size=120)
    data.loc[70, "y"] += 9
    model = ("y ~ factor(rep)", "~ id") if random else ("y ~ factor(rep) + factor(id)", None)
    table = sp.fit_many(*model, data=data, by="env").summary()

    y = data["y"].to_numpy().reshape(2, 3, 20)[0]
    error = np.square(y - y.mean(axis=0) - y.mean(axis=1, keepdims=True) + y.mean()).sum() / (2 * 19)
    h2 = 1 - error / (3 * y.mean(axis=0).var(ddof=1))
    sed = np.sqrt(2 * error / 3 * (h2 if random else 1))
    expected = [20, 60, y.mean(), 100 * np.sqrt(error) / y.mean(), h2, sed]
    assert table.loc["A", "lines":"sed"].tolist() == pytest.approx(expected, rel=1e-5)
    assert table["outliers"].tolist() == [0, 1]
    assert table["genotype"].tolist() == ["id", "id"]


@pytest.mark.parametrize(
    ("alone", "stacked"),
    [
        (("value ~ id + rep", None), ("value ~ trait + trait:id + trait:rep", None)),
        (("value ~ rep", "id"), ("value ~ trait:rep", "vsm(dsm(trait), ism(id))")),
    ],
)
def test_stacked_traits_have_a_row_each(alone, stacked):
    data = sp.stackTraits(TRIALS.query("env < 'E3'"), ["yield", "protein"])
    data.loc[10, "value"] += 5
    table = sp.fit_many(*stacked, "vsm(dsm(trait), ism(units))", data=data, by="env").summary()
    for trait, own in data.groupby("trait"):
        expected = sp.fit_many(*alone, data=own, by="env").summary().loc[:, :"sed"]
        found = table.xs(trait, level=1).loc[:, :"sed"]
        pd.testing.assert_frame_equal(found, expected, rtol=1e-3)  # the optimizer's tolerance
    assert table.query("outliers > 0").index.tolist() == [("E1", "yield")]


def test_a_first_stage_knows_its_genotype():
    data = TRIALS.query("env < 'E3'").assign(family=lambda frame: frame["id"].str[:3])
    stages = sp.two_stage(data, "env", "family", {"fixed": "yield ~ family", "random": "id"}, {"fixed": "yield ~ env"})
    families = data.groupby("env")["family"].nunique().tolist()
    assert stages.first.summary()["lines"].tolist() == np.diag(stages.first.shared_lines()).tolist() == families


def test_the_error_of_a_plot_includes_the_nugget():
    fits = sp.fit_many(["yield ~ 1"], "~ variety + units", "~ vsm(ar1m(row), ar1m(column))", data=WHEAT)
    varcomp = fits["yield ~ 1"].varcomp
    error = varcomp.query("term != 'variety' and not parameter.str.startswith('rho')")["estimate"].sum()
    assert fits.summary()["cv"].item() == pytest.approx(100 * np.sqrt(error) / WHEAT["yield"].mean())
    assert fits.summary()["genotype"].item() == "variety"
    with pytest.raises(ValueError, match="genotype must be one of"):
        fits.summary("line")


def test_shared_lines_have_records_in_both_trials():
    data = TRIALS.assign(y=TRIALS["yield"].mask(TRIALS["row"] == 1))
    present = pd.crosstab(data.dropna(subset="y")["id"], data["env"]).clip(upper=1)
    shared = sp.fit_many("y ~ 1", "~ id", data=data, by="env").shared_lines()
    assert shared.to_numpy().tolist() == (present.T @ present).to_numpy().tolist()


@pytest.mark.parametrize(
    ("fixed", "random", "rcov"),
    [
        ("yield ~ row", "~ variety + strip", None),
        ("yield ~ 1", "~ variety + spl2Dc(row, column)", None),
        ("yield ~ 1", "~ variety", "~ vsm(ar1m(row), ar1m(column))"),
    ],
)
def test_the_trend_is_what_is_left_beside_the_varieties(fixed, random, rcov):
    data = WHEAT.dropna(subset="yield").assign(strip=lambda frame: "c" + frame["column"].astype(str))
    fit = sp.mmes(fixed, random, rcov, data=data)
    rest = (data["yield"] if rcov else fit.fittedvalues) - fit.blups["variety"].iloc[:, 0][data["variety"]].to_numpy()
    image = fit.plot.field(values="trend", data=data).axes[0].images[0].get_array()
    shown = image[data["row"] - data["row"].min(), data["column"] - data["column"].min()]
    assert shown.tolist() == pytest.approx((rest - rest.mean()).tolist(), abs=1e-8)


def test_a_model_without_a_trend_says_so():
    with pytest.raises(ValueError, match="no trend"):
        sp.mmes("yield ~ 1", "~ variety", data=WHEAT).plot.field(values="trend", data=WHEAT)


@pytest.mark.parametrize("k", [1, 2])
def test_summary_shows_the_loadings_of_loadings(k, tmp_path):
    sp.mmes("yield ~ env", f"~ vsm(fam(env, k={k}), ism(id))", data=TRIALS).save(tmp_path / "fit")
    fit = sp.load(tmp_path / "fit")
    rows = fit.summary().tables[1].query("parameter.str.startswith('loading')")
    assert rows["estimate"].tolist() == fit.loadings().loadings.to_numpy().T.ravel().tolist()
    if k == 1:
        assert rows["std_error"].tolist() == pytest.approx(fit.varcomp["std_error"][:6].tolist(), rel=1e-5)
    else:
        # The closed form of the principal axis, in the triangular loadings V1 to V11.
        first, second = [f"V{i}" for i in range(1, 7)], ["0", *(f"V{i}" for i in range(7, 12))]
        cross = " + ".join(f"{a}*{b}" for a, b in zip(first, second))
        excess = " + ".join(f"{a}^2 - {b}^2" for a, b in zip(first, second))
        expected = fit.vpredict(f"x ~ V1 * sqrt((1 + ({excess}) / sqrt(({excess})^2 + 4*({cross})^2)) / 2)")
        assert rows[["estimate", "std_error"]].iloc[0].tolist() == pytest.approx(expected.iloc[0].tolist(), rel=1e-4)
