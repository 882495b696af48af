"""Public calls as a user writes them. `.ci/run` holds this file to `mypy --strict`."""

from pathlib import Path
from typing import assert_type

from statsmodels.genmod import families  # type: ignore[import-untyped]

import sommerpy as sp


def test_a_linear_model(tmp_path: Path) -> None:
    oats = sp.datasets.load("oats")
    small = sp.mmes("yield ~ variety", random="~ block", data=oats, control=sp.mmes_control())
    model = sp.MixedModel.from_formula("yield ~ variety", oats, random="~ block + block:variety")
    fit = assert_type(model.fit(start=small), sp.MixedModelResults)
    assert assert_type(fit.llf, float) >= small.llf - 1e-6
    assert assert_type(fit.converged, bool)
    assert len(sp.anova(small, fit)) == 2
    assert len(fit.predict(oats)) == assert_type(fit.nobs, int)
    assert "variety" in str(fit.means("variety"))
    assert "block" in str(fit.summary())
    fit.save(tmp_path / "oats.fit")
    assert assert_type(sp.load(tmp_path / "oats.fit").aic, float) == fit.aic


def test_a_generalised_model() -> None:
    gamma = families.Gamma(families.links.Log())
    fit = sp.mmes("yield ~ nitrogen", random="~ block", data=sp.datasets.load("oats"), family=gamma)
    assert assert_type(fit.deviance, float) > 0
    assert assert_type(fit.dispersion, float) > 0
    assert fit.predict(which="linear").max() < fit.predict().min()


def test_a_pedigree() -> None:
    A = sp.pedigree(sp.datasets.load("simulated_pedigree"))
    trials = sp.datasets.load("simulated_met")
    fit = sp.mmes("yield ~ env", random="~ vsm(ism(id), Gu=A)", data=trials, context={"A": A})
    assert len(fit.blups["id"]) == len(A.inbreeding)
