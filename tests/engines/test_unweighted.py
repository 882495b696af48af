"""Block-Schur over the blocks of a weight matrix, against the direct route on the weighted records."""

import numpy as np
import pytest
import trials
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.engines.unweighted import UnweightedEvaluation

KNOWN = "vsm(ism(units), sigma2=1, fixedSigma2=True)"
BY_BLOCKS = {"solve": {"blockSchur": "force"}}


def linked_errors(data):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(len(data), 30))
    env = data["env"].to_numpy()
    return np.linalg.inv((root @ root.T / 60 + np.diag(data["w"]) / 2) * (env == env[:, None]))


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize(
    ("random", "rcov"),
    [
        ("id + env:id", KNOWN),
        ("id + env:id", "units"),
        ("vsm(ism(id), Gu=K) + vsm(dsm(env), ism(id))", KNOWN),
        ("id + vsm(dsm(env), ism(id), Gu=K)", KNOWN),
        ("vsm(csm(env), ism(id)) + env:col", KNOWN),
    ],
)
def test_the_blocks_give_the_numbers_of_the_direct_route(random, rcov, reml):
    data = trials.trial().sample(frac=1, random_state=0)
    data.loc[data.index[:3], "y"] = np.nan
    W = linked_errors(data)
    model = sp.MixedModel.from_formula("y ~ env + I(x + 100)", data, random, rcov, W=W, context=trials.context())
    direct = model.fit(reml, {"formulation": "direct"})
    blocks = model.fit(reml, BY_BLOCKS)
    assert blocks.estimate.route.name == "schur"
    assert blocks.llf == pytest.approx(direct.llf, abs=1e-6)

    blocks = model.fit(reml, BY_BLOCKS, covPar=direct)
    assert_allclose(blocks.estimate.point.traces, direct.estimate.point.traces, rtol=1e-7)
    assert_allclose(blocks.bse, direct.bse, rtol=1e-7)
    for term in range(2):
        assert_allclose(blocks.blups[term], direct.blups[term], atol=1e-8)
        assert_allclose(blocks.pev[term], direct.pev[term], atol=1e-8)
    assert_allclose(blocks.means("env:id").table["std_error"], direct.means("env:id").table["std_error"], rtol=1e-6)
    assert_allclose(*(fit.estimate.point.evaluation.diagonals() for fit in (blocks, direct)), atol=1e-8)
    assert_allclose(blocks.diagnostics(), direct.diagnostics(), atol=1e-7)


def test_a_point_that_loses_its_digits_goes_to_a_spare_route(monkeypatch):
    data = trials.trial()
    model = sp.MixedModel.from_formula("y ~ env", data, "id + env:id", KNOWN, W=linked_errors(data))
    direct = model.fit(control={"formulation": "direct"})
    monkeypatch.setattr(UnweightedEvaluation, "rounding", np.inf)
    monkeypatch.setattr(UnweightedEvaluation, "log_det", np.nan)
    assert model.fit(control=BY_BLOCKS).llf == pytest.approx(direct.llf, abs=1e-6)
