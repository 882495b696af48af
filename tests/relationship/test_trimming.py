"""Trimming a pedigree, against a walk by hand and against the fit to the whole."""

import numpy as np
import pandas as pd
import pytest

import sommerpy as sp

GROUPS = [-1, -2, -3]


def flock(unknown=(0, *GROUPS), size=300):
    rng = np.random.default_rng(1)
    ids = np.arange(1, size + 1)
    parents = ids - rng.integers(10, 60, (2, size))
    parents = np.where((parents < 1) | (rng.random((2, size)) < 0.1), rng.choice(unknown, (2, size)), parents)
    return pd.DataFrame({"id": ids, "sire": parents[0], "dam": parents[1]}).sample(frac=1, random_state=1)


@pytest.mark.parametrize("generations", [0, 1, 3, None])
def test_it_keeps_what_a_walk_by_hand_does(generations):
    frame = flock()
    rows = frame.set_index("id")
    kept = {120, 280, 290, 300}
    for _ in range(300 if generations is None else generations):
        kept |= {parent for parent in rows.loc[list(kept)].to_numpy().ravel() if parent > 0}
    Q = sp.pedigree(frame, GROUPS).group_fractions
    Q[0] = 1 - Q.sum(axis=1)
    stand_ins = Q.idxmax(axis=1).drop(list(kept))
    expected = rows[rows.index.isin(kept)].map(lambda parent: stand_ins.get(parent, parent))

    trimmed = sp.trim_pedigree(frame, [300, "290", 280.0, 120, 300], generations, GROUPS)
    assert trimmed.fillna(0).to_numpy().tolist() == expected.reset_index().to_numpy().tolist()
    assert frame.equals(flock())


@pytest.mark.parametrize("groups", [None, GROUPS])
def test_with_all_generations_the_blups_are_unchanged(groups):
    frame = flock(groups or [0])
    data = pd.DataFrame({"id": np.arange(150, 220), "y": np.random.default_rng(2).normal(size=70)})
    trimmed = sp.trim_pedigree(frame, data["id"], groups=groups)
    assert len(trimmed) < 200
    whole, part = (
        sp.mmes("y ~ 1", "vsm(ism(id), Gu=A)", data=data, context={"A": sp.pedigree(table, groups)}, covPar=[1, 2])
        for table in (frame, trimmed)
    )
    np.testing.assert_allclose(part.blups["id"], whole.blups["id"].loc[trimmed["id"]], atol=1e-9)


def test_a_group_that_loses_its_offspring_may_still_be_listed():
    frame = pd.DataFrame({"id": ["07", "7", "c"], "sire": ["local", "import", "07"], "dam": ["local", "", "ewe"]})
    groups = ["import", "local"]
    trimmed = sp.trim_pedigree(sp.trim_pedigree(frame, ["c"], groups=groups), {"c"}, groups=groups)
    A = sp.pedigree(trimmed, groups)
    assert A.group_fractions.to_dict() == {"local": {"07": 1.0, "c": 0.5, "ewe": 0.0}}
    with pytest.raises(ValueError, match="nobody's parent"):
        sp.pedigree(trimmed, ["local", "imprt"])


@pytest.mark.parametrize("unknown", [0, "base"])
def test_long_ids_stay_exact(unknown):
    a, b, c = (2**60 + k for k in range(3))
    frame = pd.DataFrame({"id": [a, b, c], "sire": [unknown, a, b], "dam": unknown})
    groups = [unknown] if unknown else None
    A = sp.pedigree(sp.trim_pedigree(frame, [c], 1, groups), groups)
    assert A.to_frame().to_dict() == {b: {b: 1, c: 0.5}, c: {b: 0.5, c: 1}}


@pytest.mark.parametrize(
    ("ids", "generations", "message"),
    [
        ([999], None, "not in the pedigree"),
        ([], None, "one or more"),
        ([True, False], None, "mask"),
        (flock(), None, "column of ids"),
        ([1], -1, "generations"),
    ],
)
def test_refusals(ids, generations, message):
    with pytest.raises(ValueError, match=message):
        sp.trim_pedigree(flock([0]), ids, generations)


def test_a_loop_behind_a_cut_is_named():
    frame = pd.DataFrame({"id": [1, 2, 3], "sire": [2, 1, 2], "dam": -1})
    with pytest.raises(ValueError, match="own ancestors"):
        sp.trim_pedigree(frame, [3], 0, [-1])
