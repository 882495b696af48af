"""LR validation, on selected populations whose model is known."""

import numpy as np
import pandas as pd
import pytest

import sommerpy as sp

GROUPS = [-1, -2]


def population(seed=0, size=300):
    """Four generations, with sires selected on their records. A tenth of the founders are better imports."""
    rng = np.random.default_rng(seed)
    origin = np.where(np.arange(size) < size // 10, -2, -1)
    parents = np.array([origin, origin])
    u = 1.0 * (origin == -2) + rng.normal(size=size)
    tables = []
    for year in range(4):
        ids = year * size + np.arange(1, size + 1)
        y = u + rng.normal(size=size) * 2**0.5
        tables.append(pd.DataFrame({"id": ids, "sire": parents[0], "dam": parents[1], "year": year, "y": y}))
        mates = np.array([rng.choice(np.argsort(-y)[: size // 10], size), rng.permutation(size)])
        u = u[mates].mean(axis=0) + rng.normal(size=size) * 0.5**0.5
        parents = ids[mates]
    return pd.concat(tables, ignore_index=True)


def evaluate(data, A, variances=(1, 2)):
    model = sp.MixedModel.from_formula("y ~ 1", data, "vsm(ism(id), Gu=A)", context={"A": A})
    return model.fit(covPar=list(variances), control={"solve": {"method": "pcg", "tol": 1e-11}})


def validate(data, groups=GROUPS, later_groups=GROUPS, variances=(1, 2)):
    partial = evaluate(data[data["year"] < 3], sp.pedigree(data, groups), variances)
    whole = evaluate(data, sp.pedigree(data[::-1], later_groups), variances)
    return sp.lr_validation(partial, whole, data.loc[data["year"] == 3, "id"]).loc["effect"]


def test_the_right_model_passes_and_too_high_a_heritability_fails():
    populations = [population(seed, 1000) for seed in range(10)]
    right = pd.DataFrame([validate(data) for data in populations])
    wrong = pd.DataFrame([validate(data, variances=(2.4, 0.6)) for data in populations])
    assert abs(right["bias"].mean()) < 3 * right["bias"].sem() < 0.1
    assert abs(right["slope"].mean() - 1) < 3 * right["slope"].sem() < 0.1
    assert wrong["bias"].mean() > 3 * wrong["bias"].sem()
    assert wrong["slope"].mean() < 1 - 3 * wrong["slope"].sem()


def test_the_origin_of_either_fit_does_not_matter():
    data = population()
    expected = validate(data)
    np.testing.assert_allclose(validate(data, GROUPS[::-1], GROUPS), expected, atol=1e-8)
    np.testing.assert_allclose(validate(data, GROUPS[::-1], GROUPS[::-1]), expected, atol=1e-8)


@pytest.mark.parametrize("base", [None, range(1, 101)])
def test_each_trait_has_the_textbook_statistics(base, tmp_path):
    data = population(size=100)
    other = data.assign(y=data["y"] + np.random.default_rng(1).normal(size=400))[::2]
    long = pd.concat([data.assign(trait="a"), other.assign(trait="b")], ignore_index=True)
    model = {"random": "vsm(usm(trait), ism(id), Gu=A)", "context": {"A": sp.pedigree(data, GROUPS)}}
    early = long[long["year"] < 3]
    whole = sp.mmes("y ~ trait", data=long, **model)
    partial = sp.mmes("y ~ trait", data=early, covPar=whole, **model)
    partial.save(tmp_path / "last-year.fit")
    young = np.arange(301, 401)
    table = sp.lr_validation(sp.load(tmp_path / "last-year.fit"), whole, young.astype(str), "id", base=base)
    for trait, recorded in early.groupby("trait")["id"]:
        p, w = (fit.blups["id"][trait] for fit in (partial, whole))
        bias = (p - w)[young].mean() - (p - w)[list(base or recorded)].mean()
        expected = [bias, np.polyfit(p[young], w[young], 1)[0], p[young].corr(w[young])]
        np.testing.assert_allclose(table.loc[trait], expected, atol=1e-8)


def test_a_group_without_earlier_records_is_refused():
    data = population()
    data.loc[1195:, "dam"] = -3
    groups = [-3, *GROUPS]
    with pytest.raises(ValueError, match=r"5 of the ids \(1196, .*arbitrary"):
        validate(data, groups, groups)
    fits = [evaluate(records, sp.pedigree(data, groups)) for records in (data[:900], data)]
    assert np.isfinite(sp.lr_validation(*fits, range(901, 1196))).all(axis=None)


def test_equal_predictions_have_no_slope():
    data = population(size=100)
    data.loc[390:, ["sire", "dam"]] = [201, 202]
    fits = [evaluate(records, sp.pedigree(data, GROUPS)) for records in (data[:300], data)]
    assert sp.lr_validation(*fits, range(391, 401)).iloc[0].isna().tolist() == [False, True, True]


def test_refusals():
    data = population(size=100)
    partial, whole = (evaluate(records, sp.pedigree(data, GROUPS)) for records in (data[:300], data))
    with pytest.raises(ValueError, match="Swap"):
        sp.lr_validation(whole, partial, range(301, 401))
    with pytest.raises(ValueError, match="not in the partial fit"):
        sp.lr_validation(partial, whole, range(301, 405))
    with pytest.raises(ValueError, match="base="):
        sp.lr_validation(partial, whole, data["id"])
    with pytest.raises(ValueError, match="three or more"):
        sp.lr_validation(partial, whole, [301, 302, 302])
