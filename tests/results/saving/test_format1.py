"""Files of format 1 must open in every release. Never write these two again: mend the loader instead.

Both hold parts of the simulated example data. The values are those that the fits gave before they were saved.
"""

from pathlib import Path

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
