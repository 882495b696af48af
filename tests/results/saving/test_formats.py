"""Files of every format must open in every release. Never write these again: mend the loader instead.

All hold simulated data. The values are those that the fits gave before they were saved.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sommerpy as sp

HERE = Path(__file__).parent


def close(*values):
    return pytest.approx(list(values), rel=1e-8)


def test_a_spatial_trial_with_a_pedigree():
    fit = sp.load(HERE / "format1_gaussian.fit")
    assert fit.converged and fit.reml and fit.nobs == 400 and fit.family is None
    assert fit.params.tolist() == close(6.399979719, 1.044150196, -0.01512958245)
    assert fit.bse.tolist() == close(0.2591723064, 0.2215181342, 0.05706595159)
    assert fit.varcomp["estimate"][:6].tolist() == close(
        0.5533601139, 0.3870757202, 0.4947319102, 0.2597068401, 0.7060659996, 0.3666388492
    )
    assert fit.blups[0].loc["L062"].tolist() == close(0.5761395935, 0.08826486297)
    assert fit.pev[0].loc["L062"].tolist() == close(0.09157982405, 0.09122010059)
    assert fit.predict(sp.datasets.load("simulated_met")[:1]).tolist() == close(7.001014258)
    assert [fit.llf, fit.model.fit(covPar=fit).llf] == close(-352.1153324, -352.1153324)
    assert "-352.1153" in str(fit.summary()) and len(fit.history) > 2


def test_a_probit_model_with_known_matrices_of_seven_kinds():
    fit = sp.load(HERE / "format1_binomial.fit")
    assert [fit.deviance, *fit.params] == close(266.4097692, 0.04259732705, -0.07673405242)
    assert fit.bse.tolist() == close(0.3156869021, 0.1710402778)
    assert [table.loc["L003", "effect"] for table in fit.pev.values()] == close(
        0.09360911464, 0.09374988451, 0.09360911464, 0.09360911464, 0.09822916232, 0.1114453299, 0.09025583332
    )
    assert "Binomial, Probit link" in str(fit.summary())


def test_loadings_and_a_random_regression_in_format_2():
    fit = sp.load(HERE / "format2_gaussian.fit")
    assert fit.converged and fit.nobs == 800
    assert fit.params.tolist() == close(6.393113248, 1.031005438, -1.416763314, 1.685442053)
    assert fit.bse.tolist() == close(0.2576296814, 0.2241177152, 0.2389591527, 0.2844753569)
    assert fit.varcomp["estimate"][:4].tolist() == close(0.6012512964, 0.6650799289, 0.3912250674, 0.868348938)
    assert fit.varcomp["std_error"][:4].tolist() == close(0.07466604887, 0.07316347745, 0.04911719947, 0.09791026502)
    assert fit.blups["genetic"].loc["L062"].tolist() == close(0.6893698606, 0.1922811651, 0.4479871199, 0.5391256259)
    assert fit.pev["genetic"].loc["L062"].tolist() == close(0.08923497612, 0.08995996613, 0.04321128835, 0.1641258257)
    assert fit.predict(sp.datasets.load("simulated_met")[:1]).tolist() == close(7.17899569)
    assert [fit.llf, fit.model.fit(covPar=fit).llf] == close(-665.1469824, -665.1469824)


def test_a_logit_model_with_stored_and_lazy_markers_in_format_2():
    fit = sp.load(HERE / "format2_binomial.fit")
    assert [fit.deviance, *fit.params] == close(231.9950677, -0.4198335849, 0.8128391224)
    assert fit.bse.tolist() == close(0.2136170139, 0.2965431517)
    assert [fit.pev[name].loc["L003", "effect"] for name in ("stored", "lazy")] == close(0.2572848027, 0.2621809007)


@pytest.mark.filterwarnings("error")
def test_slopes_and_dropped_rows_of_the_first_release_stay_so(tmp_path):
    """`x` and `water` hold fractions, E3 has no coordinates, and one id is in lower case, which now draws a warning."""
    old = sp.load(HERE / "format1_slopes.fit")
    old.save(tmp_path / "again.fit")
    for fit in (old, sp.load(tmp_path / "again.fit")):
        assert list(fit.blups) == ["id", "x", "row:water", "vsm(ism(water), ism(id))", "vsm(ism(x), ism(id))", "M"]
        assert fit.blups["x"].loc["x", "effect"] == pytest.approx(-0.307629, abs=1e-6)
        assert fit.obsInfo["reason"].value_counts().to_dict() == {"row is missing": 200, "column is missing": 0}
        assert fit.warnings == ("200 of the 600 rows are left out: row is missing in 200.",)
        assert fit.bse.tolist() == close(0.1106898929, 0.1121056713, 0.0991567355, 0.102416176)
        assert [fit.llf, fit.model.fit(covPar=fit).llf] == close(-384.0535309, -384.0535309)
        assert fit.predict(fit.design.data[:1].drop(columns="(row)").assign(L1=1, L2=0)).tolist() == close(7.1765332522)


def test_fractional_ids_dates_a_matrix_and_a_trial_without_a_map_in_format_3():
    fit = sp.load(HERE / "format3_gaussian.fit")
    assert fit.converged and fit.nobs == 600
    assert fit.params.tolist() == close(6.340057653, 0.9650506523, -1.396767178, 0.5214351848, -0.4495790759)
    assert fit.bse.tolist() == close(0.08891815157, 0.1060629912, 0.08740492903, 0.02824919453, 0.02825268908)
    assert fit.blups["line"].loc[106.2].tolist() == close(0.5702134494, 0.02088470246)
    assert fit.pev["line"].loc[106.2].tolist() == close(0.07929379648, 0.004463202421)
    assert [fit.llf, fit.model.fit(covPar=fit).llf] == close(-592.8470874, -592.8470874)


def test_a_logit_model_with_a_pedigree_in_format_3():
    fit = sp.load(HERE / "format3_binomial.fit")
    assert [fit.deviance, *fit.params] == close(115.8953924, -0.09227242537, -0.2560099346)
    assert [*fit.bse, fit.pev["id"].loc["L003", "effect"]] == close(0.6871110482, 0.3583850231, 1.761172885)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_generalised_fit_of_the_first_three_formats_is_by_pql(number):
    fit = sp.load(HERE / f"format{number}_binomial.fit")
    assert fit.integration == "pql" and np.isnan(fit.llf) and "by PQL" in str(fit.summary())


def test_a_score_beside_a_weight_with_a_correlated_residual_in_format_4():
    fit = sp.load(HERE / "format4_familym.fit")
    assert fit.converged and fit.integration == "ep" and fit.df_modelwc == 9
    assert [fit.llf, *fit.params, *fit.bse] == close(
        -1022.391786, 0.2171183693, 30.07139863, 0.1168425089, 0.7684213201
    )
    assert fit.varcomp["std_error"].tolist() == close(
        0.1005848006, 0.6432169386, 5.59170289, 0, 0.3517561837, 2.594130691
    )
    assert fit.thresholds.loc["ease", "2|3"].tolist() == close(1.42822614, 0.1183454753)
    assert fit.pev[0].loc[3].tolist() == close(0.0718126598, 3.2843843)
    mean_score = fit.means("trait", scale="response", marginal=True).table.loc["ease"]  # it moves with all the shifts
    assert mean_score["std_error"] == pytest.approx(0.09568954573, rel=1e-6)


def test_clumped_counts_with_a_separated_reference_level_in_format_4():
    fit = sp.load(HERE / "format4_counts.fit")
    assert fit.params.drop("x").tolist() == [-np.inf, np.inf, np.inf] and "Separation" in fit.warnings[0]
    assert [fit.llf, fit.params["x"], fit.bse["x"]] == close(-323.0979408, 0.6375203321, 0.1035801576)
    assert fit.alpha.loc["alpha"].tolist() == close(0.5145441979, 0.1010292076)
    assert fit.wald().loc["diet", ["Df", "Wald"]].tolist() == close(1, 17.40901546)


def test_a_strm_of_format_4_stays_a_kronecker_product():
    fit = sp.load(HERE / "format4_product.fit")
    assert list(fit.blups) == ["strm(own=vsm(usm(env), ism(id)), product=vsm(usm(env), ism(mate)))"]
    assert fit.blups[0].loc["L004", ["own:E2", "product:E2"]].tolist() == close(-0.03994372202, 0.000291083757)
    assert [fit.llf, fit.model.fit(covPar=fit).llf] == close(-460.1906186, -460.1906186)
    assert fit.model.vcParams["free"].sum() == 6


def test_a_maternal_effect_a_spline_dominance_and_a_variance_function_in_format_5():
    fit = sp.load(HERE / "format5_maternal.fit")
    assert [fit.llf, *fit.params] == close(-596.3856255, 10.4219866, -5.237969682, -0.00971570847)
    assert fit.bse.tolist() == close(0.5529667648, 0.5399630435, 0.01046443405)
    assert fit.blups[0].loc[70].tolist() == close(-0.5609172766, 0.005739036534, -0.1652171476)
    assert fit.predict(fit.design.data[:1]).tolist() == close(7.435457997)


def test_a_single_step_in_marker_space_with_groups_in_format_5():
    fit = sp.load(HERE / "format5_single_step.fit")
    assert [fit.llf, *fit.blups[0].loc[110], *fit.pev[0].loc[110]] == close(-251.9915375, 0.4054668557, 0.9139073023)
    assert sp.marker_effects(fit).score(pd.DataFrame([[1] * 12])).iloc[0].tolist() == close(-0.09348838902)
