"""The check of genotypes, against planted faults and against counting pair by pair."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import sommerpy as sp

TABLES = ["parentage", "duplicates", "low_call_individuals", "low_call_markers", "not_in_pedigree"]


def herd(markers=1501, frequencies=(0.05, 0.95)):
    """Forty founders, and two generations of full-sib families."""
    rng = np.random.default_rng(1)
    calls = rng.binomial(2, rng.uniform(*frequencies, markers), (40, markers))
    parents = np.zeros((40, 2), dtype=int)
    for first in (0, 40):
        mates = np.repeat(first + rng.permutation(40)[:20].reshape(10, 2), 4, axis=0)
        calls = np.vstack([calls, rng.binomial(1, calls[mates] / 2).sum(axis=1)])
        parents = np.vstack([parents, mates + 1])
    ids = np.arange(1, 121)
    return pd.DataFrame(calls, ids, dtype=float), pd.DataFrame({"id": ids, "sire": parents[:, 0], "dam": parents[:, 1]})


def misread(calls, errors=0.005, missing=0.03):
    rng = np.random.default_rng(2)
    wrong = (calls + rng.integers(1, 3, calls.shape)) % 3
    return calls.mask(rng.random(calls.shape) < errors, wrong).mask(rng.random(calls.shape) < missing)


def faulty():
    calls, parents = herd()
    calls.loc[121] = calls.loc[90]
    parents.loc[100, "sire"] = parents.loc[110, "sire"]
    calls = misread(calls)
    calls.loc[7, ::2] = np.nan
    calls.loc[::3, 11] = np.nan
    return calls, parents


def test_the_counts_are_those_of_each_pair():
    calls, parents = faulty()
    check = sp.check_genotypes(calls, parents)
    assert len(check.parentage) == 160
    for link in check.parentage.itertuples():
        gap = (calls.loc[link.id] - calls.loc[link.parent]).abs()
        assert (link.opposed, link.compared) == ((gap == 2).sum(), gap.count())
        assert parents.set_index("id").loc[link.id, link.role] == link.parent
    gap = (calls.loc[90] - calls.loc[121]).abs()
    assert check.duplicates.iloc[:, :4].to_numpy().tolist() == [[90, 121, (gap > 0).sum(), gap.count()]]
    assert check.conflicts[["id", "role"]].to_numpy().tolist() == [[101, "sire"]]
    assert check.low_call_individuals.to_numpy().tolist() == [[7, calls.loc[7].count() / 1501]]
    call_rates = calls.count().sort_values(kind="stable") / 121
    assert check.low_call_markers.to_numpy().tolist() == [list(row) for row in call_rates[call_rates < 0.9].items()]
    assert check.not_in_pedigree["id"].tolist() == [121]
    assert "conflicts: 1 of 160 parent links tested" in repr(check)


@pytest.mark.parametrize(("frequencies", "errors"), [((0.05, 0.95), 0.01), ((0.01, 0.08), 0.0002)])
def test_close_relatives_of_a_parent_conflict_and_errors_do_not(frequencies, errors):
    calls, parents = herd(8000, frequencies)
    parents = parents.set_index("id")
    parents.loc[100, "sire"] = parents.loc[parents.loc[100, "sire"], "sire"]
    dam = parents.loc[110, "dam"]
    parents.loc[110, "dam"] = dam + (1 if dam % 2 else -1)  # her full sister
    check = sp.check_genotypes(misread(calls, errors), sp.pedigree(parents.reset_index()))
    assert check.conflicts[["id", "role"]].to_numpy().tolist() == [[100, "sire"], [110, "dam"]]
    assert check.duplicates.empty


def test_duplicates_are_found_in_poor_samples_and_across_chips():
    calls, _ = herd(3000)
    copies = calls.loc[61:120].set_axis(range(121, 181))
    calls = misread(pd.concat([calls, copies]), errors=0.01)
    calls.loc[121:140, calls.columns % 10 > 0] = np.nan
    calls.loc[141:160] = misread(calls.loc[141:160], 0, missing=0.85)
    calls.loc[101:110, :1499] = calls.loc[161:170, :1999] = np.nan
    calls.loc[1] = np.nan
    check = sp.check_genotypes(calls)
    expected = []
    for (i, a), (j, b) in combinations(zip(calls.index, calls.to_numpy()), 2):
        gap = abs(a - b)
        compared = np.isfinite(gap).sum()
        if compared >= 64 and (gap > 0).sum() <= check.limits["max_difference"] * compared:
            expected.append([i, j])
    assert check.duplicates[["id", "other"]].to_numpy().tolist() == expected
    assert expected == [[i, i + 60] for i in range(61, 121)]


@pytest.mark.parametrize("form", ["centred", "dosages", "bytes", "plink", "dask"])
def test_every_source_gives_the_same(form, tmp_path):
    calls, parents = faulty()
    packed = calls.fillna(-127).to_numpy(dtype=np.int8, copy=True)
    if form == "plink":
        bed_reader = pytest.importorskip("bed_reader")
        with_x = np.hstack([packed, packed[::-1, :200]])
        bed_reader.to_bed(tmp_path / "a.bed", with_x, {"chromosome": ["1"] * 1501 + ["X"] * 200, "sid": range(1701)})
        source = bed_reader.open_bed(tmp_path / "a.bed")
    elif form == "dask":
        source = pytest.importorskip("dask.array").from_array(packed, chunks=(50, 333))
    else:
        source = {"centred": calls - 1, "dosages": 0.1 + 0.9 * calls, "bytes": packed}[form]
    check = sp.check_genotypes(source, parents.astype(str)[::-1], labels=calls.index)
    expected = sp.check_genotypes(calls, parents)
    for name in TABLES:
        assert getattr(check, name).astype(str).equals(getattr(expected, name).astype(str))


def test_tetraploids_oppose_only_at_the_ends():
    rng = np.random.default_rng(3)
    calls = pd.DataFrame(rng.binomial(4, 0.5, (20, 4000)))
    calls.loc[20] = rng.hypergeometric(calls[1:3], 4 - calls[1:3], 2).sum(axis=0)
    check = sp.check_genotypes(calls, pd.DataFrame({"id": [20], "sire": [1], "dam": [3]}), ploidy=4)
    assert check.parentage["opposed"].tolist() == [0, (abs(calls.loc[20] - calls.loc[3]) == 4).sum()]
    assert check.conflicts["role"].tolist() == ["dam"]


def test_ids_out_of_step_are_suspected():
    calls, parents = herd()
    with pytest.warns(sp.ModelWarning, match="order of the calls"):
        sp.check_genotypes(calls.sample(frac=1, random_state=1), parents, labels=calls.index)


@pytest.mark.parametrize("function", [sp.check_genotypes, sp.A_mat, sp.grm_matrix])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "float64"])
def test_a_five_left_in_the_calls_is_refused(function, dtype):
    with pytest.raises(ValueError, match="rite a missing call as NaN"):
        function(faulty()[0].fillna(5).astype(dtype))


def test_refusals():
    calls, parents = herd()
    with pytest.raises(ValueError, match="not in the pedigree"):
        sp.check_genotypes(calls.rename("{:04}".format), parents)
    with pytest.raises(ValueError, match="takes 64"):
        sp.check_genotypes(calls.iloc[:, :30])
    for name in ("min_call_rate", "max_conflict", "max_difference"):
        with pytest.raises(ValueError, match=name):
            sp.check_genotypes(calls, **{name: 90})
