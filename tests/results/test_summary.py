"""The summary, as it is printed and typeset."""

import re

import pytest
from statsmodels.genmod import families

import sommerpy as sp

OATS = sp.datasets.load("oats")


@pytest.mark.parametrize("family", [None, families.Gamma(families.links.Log())])
def test_our_own_words_are_ascii(family):
    summary = sp.mmes("yield ~ nitrogen", "block + block:variety", data=OATS, family=family).summary()
    assert all(text.isascii() for text in (summary.as_text(), summary.as_html(), summary.as_latex()))


def test_latex_keeps_significant_digits_and_escapes_labels():
    data = OATS.assign(y=OATS["yield"] / 1e5, kind=OATS["variety"].replace("Victory", r"z_50% & \x"))
    fit = sp.mmes("y ~ kind", "block", data=data)
    latex = fit.summary().as_latex()
    shown = [float(number) for number in re.findall(r"sigma2 & (\S+)", latex)]
    assert shown == pytest.approx(fit.varcomp["estimate"].tolist(), rel=1e-4)
    assert r"z\_50\% \& \textbackslash{}x" in latex
