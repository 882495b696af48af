"""Arguments of other packages get their spelling here, and each spelling runs."""

import ast
import re

import pytest

import sommerpy as sp
from sommerpy.formula.pasted import EQUIVALENTS

OATS = sp.datasets.load("oats")


def advice(name):
    with pytest.raises(ValueError, match=f"no argument '{name}'") as error:
        sp.mmes("yield ~ 1", data=OATS, **{name: 1})
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("henderson", '{"formulation": "henderson"}'),
        ("method", "reml=False"),
        ("residual", "rcov="),
        ("contrasts", "C(variety, contr.sum)"),
        ("nIters", '{"maxIters": 50}'),
        ("verbose", '{"diagnostics": {"verbose": True}}'),
        ("tolParConvLL", "likelihoodTol"),
        ("na.action", "naMethodX"),
        ("G.param", "start="),
        ("stepWeight", '{"proposal": {"stepWeight": ...}}'),
        ("formulation", '{"formulation": ...}'),
        ("REML", "Did you mean 'reml'"),
        ("weight", "Did you mean 'weights'"),
        ("precision", "go in control="),
    ],
)
def test_the_spelling_here(name, spelling):
    assert spelling in advice(name)


def test_fit_many_gives_the_same_advice():
    with pytest.raises(ValueError, match="maxIters"):
        sp.fit_many("yield ~ 1", data=OATS, by="variety", nIters=5)


@pytest.mark.parametrize("control", sorted(set(re.findall(r"control=(\{.*?\}+)", " ".join(EQUIVALENTS.values())))))
def test_each_control_that_is_offered_reaches_the_optimum(control):
    fit = sp.mmes("yield ~ C(variety, contr.sum)", "block", data=OATS, control=ast.literal_eval(control))
    means = OATS.groupby("block")["yield"].mean()
    assert fit.varcomp["estimate"] @ [1, 1 / 12] == pytest.approx(means.var(), rel=1e-2)
