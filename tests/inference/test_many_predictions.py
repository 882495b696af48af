"""Errors of many predictions, which come from the equations, against those of the direct route's solves."""

import pandas as pd
import pytest
import trials
from numpy.testing import assert_allclose

from sommerpy.engines import henderson, schur
from sommerpy.inference import combination

HENDERSON = {"solve": {"method": "ldlt"}}
SCHUR = {"solve": {"blockSchur": "force"}}
FIELDS = "dsumm(vsm(ar1m(col), ar1m(row)), by=env)"


@pytest.mark.filterwarnings("ignore::sommerpy.ModelWarning")
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("random", "rcov", "control"),
    [
        ("id + env:col", None, HENDERSON),
        ("vsm(usm(env), ism(id), Gu=ped) + col", FIELDS, HENDERSON),
        ("vsm(ism(id), Gu=K) + vsm(dsm(env), ism(id))", None, HENDERSON),
        ("vsm(fam(env, k=2), ism(id)) + vsm(dsm(env), ism(col))", FIELDS, HENDERSON),
        ("vsm(fam(env, k=2), ism(id)) + vsm(dsm(env), ism(col))", FIELDS, SCHUR),
        ("vsm(fam(env, k=1), ism(id), Gu=ped) + vsm(rrm(env, k=1), ism(id)) + row", None, SCHUR),
        ("vsm(dsm(env), ism(id), Gu=K) + id", None, SCHUR),
    ],
)
def test_errors_from_the_equations_are_those_of_solves(random, rcov, control, is_sparse, monkeypatch):
    model = trials.model(random, rcov)
    witness = model.fit(control={"formulation": "direct", "convergence": {"maxIters": 1}})
    data = trials.trial()
    shuffled = data.assign(id=data["id"].to_numpy()[::-1])
    rows = pd.concat([data, shuffled, data.head(3).assign(col=99)], ignore_index=True)
    expected = witness.get_prediction(rows).se_mean

    monkeypatch.setattr(combination, "MANY_ROWS", 0)
    monkeypatch.setattr(combination.Combination, "_error_columns", None)
    monkeypatch.setattr(combination.Combination, "_variances_by_basis", None)
    if is_sparse:
        monkeypatch.setattr(henderson.Henderson, "_suits_dense", lambda self, size: False)
        monkeypatch.setattr(schur, "SMALL_BORDER", 0)
        monkeypatch.setattr(schur, "DENSE_SHARE", 2)
    assert_allclose(model.fit(control=control, covPar=witness).get_prediction(rows).se_mean, expected, rtol=1e-7)
