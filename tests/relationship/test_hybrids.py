"""Specific combining ability, whose covariance is the product of two known matrices, against dense formulas."""

import numpy as np
import pandas as pd
import pytest
import textbook
from numpy.testing import assert_allclose

import sommerpy as sp

RNG = np.random.default_rng(0)
DENT = [f"d{i}" for i in range(8)]
FLINT = [f"f{i}" for i in range(7)]
CROSSES = pd.MultiIndex.from_product([DENT, FLINT], names=["dent", "flint"]).to_frame(index=False)
MADE = RNG.choice(CROSSES.query("dent not in ['d0', 'd5'] and flint != 'f2'").index, 50)
DATA = CROSSES.loc[MADE].reset_index(drop=True).assign(y=RNG.normal(size=50) + 2 * RNG.normal(size=56)[MADE])
GF = sp.A_mat(pd.DataFrame(2 * RNG.integers(0, 2, (7, 30)), FLINT))
KNOWN = {
    "markers": sp.A_mat(pd.DataFrame(2 * RNG.integers(0, 2, (8, 30)), DENT)),
    "pedigree": sp.pedigree(pd.DataFrame({"id": DENT[1:], "sire": DENT[:7], "dam": ["d0", 0, *DENT[:5]]})),
}
GCA = "vsm(ism(dent), Gu=Gd) + vsm(ism(flint), Gu=Gf) + "
SCA = "vsm(ownm(dent, K=Gd), ism(flint), Gu=Gf, name='sca')"


def hybrid_fit(Gd, sca=SCA, **options):
    return sp.mmes("y ~ 1", GCA + sca, data=DATA, context={"Gd": Gd, "Gf": GF}, **options)


def kernels(Gd):
    """Over all the crosses."""
    dent, flint = Gd.submatrix(CROSSES["dent"]).to_numpy(), GF.submatrix(CROSSES["flint"]).to_numpy()
    return np.array([dent, flint, dent * flint])


def kriged(G, residual, train=slice(None)):
    """The predictions of all the crosses, and the covariance of their errors."""
    made, y = MADE[train], DATA["y"].to_numpy()[train]
    ones = np.ones((len(made), 1))
    bordered = np.block([[G[np.ix_(made, made)] + residual * np.eye(len(made)), ones], [ones.T, 0]])
    right = np.vstack([G[made], np.ones(len(G))])
    weights = np.linalg.solve(bordered, right)
    return y @ weights[:-1], G - right.T @ weights


@pytest.mark.parametrize("route", ["henderson", "direct"])
@pytest.mark.parametrize("kind", KNOWN)
def test_a_saved_fit_predicts_every_cross(kind, route, tmp_path):
    hybrid_fit(KNOWN[kind], covPar=[1.0, 2.0, 0.5, 0.8], control={"formulation": route}).save(tmp_path / "fit")
    fit = sp.load(tmp_path / "fit")
    K = kernels(KNOWN[kind])
    G = np.tensordot([1.0, 2.0, 0.5], K, 1)
    values, errors = kriged(G, 0.8)
    prediction = fit.get_prediction(CROSSES)
    assert_allclose(prediction.predicted_mean, values, atol=1e-8)
    assert_allclose(prediction.se_mean**2, errors.diagonal(), atol=1e-8)
    means = fit.means("dent:flint", levels={"dent": DENT, "flint": FLINT})
    assert_allclose(means.table["estimate"], values, atol=1e-8)
    assert_allclose(means.vcov, errors, atol=1e-8)

    P = textbook.projection(G[np.ix_(MADE, MADE)] + 0.8 * np.eye(50), np.ones((50, 1)))
    with_records = 0.5 * K[2][:, MADE]
    sca = with_records @ P @ DATA["y"].to_numpy()
    pev = np.diag(0.5 * K[2] - with_records @ P @ with_records.T)
    for table, expected in [(fit.blups["sca"], sca), (fit.pev["sca"], pev)]:
        by_parents = pd.DataFrame(expected.reshape(8, 7).T, FLINT, DENT)
        assert_allclose(table, by_parents.drop(columns=["d0", "d5"]), atol=1e-8)


@pytest.mark.parametrize("by", [["dent", "flint"], ["dent"], ["flint"]])
def test_cross_validation_leaves_out_crosses_or_parents(by):
    fit = hybrid_fit(KNOWN["markers"], covPar=[1.0, 2.0, 0.5, 0.8])
    G = np.tensordot([1.0, 2.0, 0.5], kernels(KNOWN["markers"]), 1)
    folds = DATA.groupby(by).ngroup().to_numpy()
    expected = [kriged(G, 0.8, folds != fold)[0][cross] for fold, cross in zip(folds, MADE)]
    assert_allclose(sp.cross_validate(fit, by=by).table["predicted"], expected, atol=1e-8)


@pytest.mark.parametrize("kind", KNOWN)
def test_the_variance_is_that_of_the_product_however_it_is_written(kind):
    fit = hybrid_fit(KNOWN[kind])
    *variances, residual = fit.varcomp["estimate"]
    assert variances[2] > 0.1
    V = np.tensordot(variances, kernels(KNOWN[kind]), 1)[np.ix_(MADE, MADE)] + residual * np.eye(50)
    assert fit.llf == pytest.approx(textbook.log_likelihood(DATA["y"].to_numpy(), np.ones((50, 1)), V))
    for sca in ("vsm(ownm(flint, K=Gf), ism(dent), Gu=Gd)", "vsm(ownm(dent, K=Gd), ownm(flint, K=Gf))"):
        assert_allclose(hybrid_fit(KNOWN[kind], sca).varcomp["estimate"], fit.varcomp["estimate"], atol=1e-3)
