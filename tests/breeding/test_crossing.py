import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import sommerpy as sp
from sommerpy.breeding import linkage

pytestmark = pytest.mark.filterwarnings("ignore:crosses.*heterozygous")
RNG = np.random.default_rng(1)
NAMES = [f"m{k}" for k in range(30)]
MAP = pd.DataFrame({"chromosome": np.repeat([0, 1, 2], 10), "position": np.sort(RNG.uniform(0, 90, (3, 10))).ravel()})
MAP.index = NAMES
LINES = pd.DataFrame(2.0 * RNG.integers(2, size=(60, 30)), [f"L{i}" for i in range(60)], NAMES)
TRIAL = pd.DataFrame({"id": np.tile(LINES.index, 4), "trait": np.repeat(["a", "b", "a", "b"], 60)})
TRIAL["y"] = np.tile((LINES.to_numpy() @ RNG.normal(size=(30, 2))).T.ravel(), 2) + RNG.normal(size=240)
G = sp.A_mat(LINES)


@pytest.fixture(scope="module")
def fit():
    return sp.mmes("y ~ 1", "~ vsm(ism(id), Gu=G)", data=TRIAL.query("trait == 'a'"), context={"G": G})


def gametes(one, other, rng, count=200_000):
    """Crossovers fall as a Poisson process, and each chromosome starts on either strand."""
    morgans = MAP.groupby("chromosome")["position"].diff().to_numpy() / 100
    switches = rng.poisson(np.nan_to_num(morgans), (count, 30))
    switches[:, np.isnan(morgans)] = rng.integers(2, size=(count, 3))
    return np.where(switches.cumsum(axis=1) % 2, one, other)


def test_simulated_meioses_agree(fit):
    effects = sp.marker_effects(fit)
    a = effects.effects.iloc[:, 0][NAMES].to_numpy()
    table = sp.crosses(fit, MAP.sample(frac=1, random_state=0), ["L7", "L2", "L30"], selected=0.2)
    assert table["usefulness"].is_monotonic_decreasing
    for cross in table.itertuples():
        pair = [cross.parent_1, cross.parent_2]
        lines = 2 * gametes(*LINES.loc[pair].to_numpy() / 2, np.random.default_rng(0)) @ a
        assert cross.sd == pytest.approx(lines.std(), rel=0.01)
        assert cross.mean == pytest.approx(fit.blups[0].loc[pair].mean().item())
        assert cross.usefulness == pytest.approx(stats.norm(cross.mean, cross.sd).mean() + 1.39981 * cross.sd, abs=1e-4)
        assert cross.coancestry == pytest.approx(G.submatrix(pair).iloc[0, 1] / 2)


def test_heterozygous_parents_are_averaged_over_phases(fit):
    rng = np.random.default_rng(2)
    parents = LINES[:2].mask(rng.random((2, 30)) < 0.5, 1.0)
    a = sp.marker_effects(fit).effects.iloc[:, 0][NAMES].to_numpy()
    strands = [rng.random((200_000, 30)) < x / 2 for x in parents.to_numpy()]
    from_parents = [gametes(strand, x - strand, rng) for strand, x in zip(strands, parents.to_numpy())]
    with pytest.warns(sp.ModelWarning, match="2 parents are heterozygous"):
        table = sp.crosses(fit, MAP, parents)
    assert table["sd"].item() == pytest.approx((2 * gametes(*from_parents, rng) @ a).std(), rel=0.01)


def test_a_missing_call_is_either_homozygote(fit):
    def variance(call):
        parents = LINES[:2].copy()
        parents.loc["L0", "m4"] = call
        return sp.crosses(fit, MAP, parents)["sd"].item() ** 2

    p = LINES["m4"].mean() / 2
    assert variance(np.nan) == pytest.approx(p * variance(2) + (1 - p) * variance(0))


def test_an_index_is_the_sum_of_its_traits():
    both = sp.mmes("y ~ trait", "~ vsm(usm(trait), ism(id), Gu=G)", data=TRIAL, context={"G": G})
    a = (sp.marker_effects(both).effects.loc[NAMES] @ [2, -1]).to_numpy()
    b = a * (LINES.loc["L0"] - LINES.loc["L1"]).to_numpy() / 2
    chromosome, cM = MAP.to_numpy().T
    R = np.equal.outer(chromosome, chromosome) * np.exp(-np.abs(np.subtract.outer(cM, cM)) / 50)
    assert sp.crosses(both, MAP, ["L0", "L1"], {"b": -1, "a": 2})["sd"].item() == pytest.approx(np.sqrt(b @ R @ b))
    with pytest.raises(ValueError, match="weights by name"):
        sp.crosses(both, MAP)


def test_a_main_effect_and_its_interaction_are_summed():
    def crossed(random, covPar):
        both = sp.mmes("y ~ trait", random, data=TRIAL, context={"G": G}, covPar=[*covPar, 1.0])
        return sp.crosses(both, MAP, weights={"a": 2, "b": -0.5})

    apart = crossed("vsm(ism(id), Gu=G) + vsm(dsm(trait), ism(id), Gu=G)", [3.0, np.diag([1.0, 2])])
    pd.testing.assert_frame_equal(apart, crossed("vsm(usm(trait), ism(id), Gu=G)", [3 + np.diag([1.0, 2])]))


@pytest.mark.parametrize("kind", ["single step", "APY"])
def test_the_mean_is_that_of_the_parents_blups(kind):
    families = pd.DataFrame({"id": LINES.index, "sire": np.repeat(["s", "t", "u"], 20), "dam": "d"})
    Gu = sp.APY(G, core=LINES.index[:15]) if kind == "APY" else sp.H_mat(sp.pedigree(families), G, blend=0.3)
    fit = sp.mmes("y ~ 1", "~ vsm(ism(id), Gu=Gu)", data=TRIAL.query("trait == 'a'"), context={"Gu": Gu})
    table = sp.crosses(fit, MAP)
    blups = fit.blups["id"]["effect"]
    np.testing.assert_allclose(table["mean"], (table["parent_1"].map(blups) + table["parent_2"].map(blups)) / 2)


def test_maps_in_other_forms(fit, tmp_path):
    expected = sp.crosses(fit, MAP)
    table = MAP.rename_axis("marker").reset_index().astype({"chromosome": str})[["chromosome", "marker", "position"]]
    cumulative = MAP.assign(position=MAP["position"] + 1500 * MAP["chromosome"])
    for positions in table, pl.from_pandas(table), cumulative:
        pd.testing.assert_frame_equal(sp.crosses(fit, positions), expected)
    with pytest.warns(sp.ModelWarning, match="Mb"):
        sp.crosses(fit, MAP.assign(position=9 * MAP["position"]))
    bed_reader = pytest.importorskip("bed_reader")
    properties = {"sid": NAMES, "chromosome": table["chromosome"], "cm_position": table["position"]}
    bed_reader.to_bed(tmp_path / "lines.bed", LINES.to_numpy(copy=True), properties)
    found = sp.crosses(fit, bed_reader.open_bed(tmp_path / "lines.bed"))
    np.testing.assert_allclose(found["usefulness"], expected["usefulness"], atol=1e-5)  # the file's single precision


def test_a_mating_list_gets_its_own_pairs(fit):
    pairs = pd.DataFrame({"parent_1": ["L9", "L2", "L2"], "parent_2": ["L2", "L9", "L30"], "seeds": [5, 6, 7]})
    found = sp.crosses(fit, MAP, pairs.set_axis([3, 3, 0])).sort_values("seeds", ignore_index=True)
    pd.testing.assert_frame_equal(found[pairs.columns], pairs, check_dtype=False)
    for k, pair in enumerate(pairs[["parent_1", "parent_2"]].to_numpy()):
        alone = sp.crosses(fit, MAP, pair).iloc[0, 2:]
        assert found.loc[k, alone.index].tolist() == pytest.approx(alone.tolist())
    with pytest.raises(ValueError, match="lacks a parent"):
        sp.crosses(fit, MAP, pairs.replace("L30", None))


def test_less_may_be_better(fit):
    assert sp.crosses(fit, MAP, weights=-1, selected=1)["mean"][0] == pytest.approx(-sp.crosses(fit, MAP)["mean"].min())


@pytest.mark.parametrize("place", [None, ("Un", 5.0), (0, 0.0), (np.nan, 3.0), (1, np.nan), (1, -9), (7, 0)])
def test_unplaced_markers_are_unlinked(fit, place, monkeypatch):
    monkeypatch.setattr(linkage, "MANY", 10)
    apart = MAP.assign(chromosome=[*range(10, 20), *MAP["chromosome"][10:]])
    unplaced = [] if place is None else [pd.DataFrame([place] * 10, NAMES[:10], MAP.columns)]
    with pytest.warns(sp.ModelWarning, match="10 markers have no place"):
        table = sp.crosses(fit, pd.concat([MAP[10:], *unplaced]))
    pd.testing.assert_frame_equal(table, sp.crosses(fit, apart))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": MAP.assign(position=MAP["position"] / 100)}, "in cM"),
        ({"positions": MAP.assign(position=MAP["position"] * 1e6)}, "in cM"),
        ({"positions": MAP.reset_index()}, "its name in the index"),
        ({"positions": pd.concat([MAP, MAP[:1]])}, "repeat"),
        ({"parents": "L1"}, "two parents"),
        ({"parents": ["L1", "L1"]}, "repeat"),
        ({"parents": ["L1", "X"]}, "'X'"),
        ({"selected": 10}, "between 0 and 1"),
    ],
)
def test_refusals(fit, change, message):
    with pytest.raises(ValueError, match=message):
        sp.crosses(fit, **{"positions": MAP} | change)
