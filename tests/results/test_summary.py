"""The summary, as it is printed and typeset."""

import re

import numpy as np
import pandas as pd
import pytest
from statsmodels.genmod import families

import sommerpy as sp

OATS = sp.datasets.load("oats")


@pytest.mark.parametrize("family", [None, families.Gamma(families.links.Log()), families.NegativeBinomial(alpha=0.01)])
@pytest.mark.parametrize("integration", ["ep", "pql"])
def test_our_own_words_are_ascii(family, integration):
    summary = sp.mmes("yield ~ nitrogen", "block", data=OATS, family=family, integration=integration).summary()
    assert all(text.isascii() for text in (summary.as_text(), summary.as_html(), summary.as_latex()))


def test_latex_keeps_significant_digits_and_escapes_labels():
    data = OATS.assign(y=OATS["yield"] / 1e5, kind=OATS["variety"].replace("Victory", r"z_50% & \x"))
    fit = sp.mmes("y ~ kind", "block", data=data)
    latex = fit.summary().as_latex()
    shown = [float(number) for number in re.findall(r"sigma2 & (\S+)", latex)]
    assert shown == pytest.approx(fit.varcomp["estimate"].tolist(), rel=1e-4)
    assert r"z\_50\% \& \textbackslash{}x" in latex


@pytest.mark.filterwarnings("ignore::sommerpy.ModelWarning")
def test_a_large_term_is_told_by_the_kinds_of_its_parameters():
    rng = np.random.default_rng(0)
    cells = [[f"E[{i}]" for i in range(25)], range(12), range(2)]
    data = pd.MultiIndex.from_product(cells, names=["env", "id", "rep"]).to_frame(index=False)
    data["y"] = rng.normal(size=12)[data["id"]] + rng.normal(size=len(data))
    terms = "rep + vsm(fam(env, k=1), ism(id))", "dsumm(vsm(ar1m(id), ism(rep)), by=env)"
    fit = sp.mmes("y ~ 1", *terms, data, control={"convergence": {"maxIters": 1}})
    summary = fit.summary()
    _, small, kinds, _ = summary.tables
    assert small["term"].tolist() == ["rep"]
    assert kinds["parameter"].tolist() == ["loading[F1]", "specific_variance", "variance", "rho"]
    assert kinds["count"].tolist() == [25] * 4
    assert kinds["median"].iloc[-1] == fit.varcomp.query("parameter == 'rho'")["estimate"].median()
    assert len(str(summary).splitlines()) < 30
