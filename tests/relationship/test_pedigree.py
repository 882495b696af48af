import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sommerpy.base.messages import ModelWarning
from sommerpy.relationship import inbreeding
from sommerpy.relationship.pedigree import pedigree

pytestmark = pytest.mark.filterwarnings("error")


def table(*rows):
    return pd.DataFrame(rows, columns=["id", "sire", "dam"])


def tangled(seed, size=120):
    """Overlapping generations, selfing, parents in both roles and unknown parents, with A by the tabular method."""
    rng, A, rows = np.random.default_rng(seed), np.zeros((size + 1, size + 1)), []
    for i in range(1, size + 1):
        sire, dam = rng.integers(max(i - 12, 0), i, 2) * (rng.random(2) > 0.15)
        A[i, :i] = A[:i, i] = (A[sire, :i] + A[dam, :i]) / 2
        A[i, i] = 1 + A[sire, dam] / 2
        rows.append((i, sire, dam))
    return table(*rows), pd.DataFrame(A).iloc[1:, 1:]


def assert_relationship(known, A):
    ids = [int(label) for label in known.labels]
    assert sorted(ids) == list(A.index)
    assert_allclose(known.to_frame(), A.loc[ids, ids], atol=1e-12)
    assert_allclose(known.inbreeding, np.diag(A.loc[ids, ids]) - 1, atol=1e-12)
    assert_allclose(known.inverse @ A.loc[ids, ids].to_numpy(), np.eye(len(A)), atol=1e-10)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("limits", [{}, {"INTERPRETED_SIZE": 0}, {"INTERPRETED_VISITS": 50}])
def test_shuffled_rows_give_the_tabular_method(seed, limits, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setattr(inbreeding, name, value)
    frame, A = tangled(seed)
    assert_relationship(pedigree(frame.sample(frac=1, random_state=seed)), A)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda f: pd.concat([f, f[::3]]),
        lambda f: f.replace(0, np.nan),
        lambda f: f.astype("Int64").replace(0, pd.NA),
        lambda f: f.astype(str),
        lambda f: f.astype(str).replace("0", ""),
        lambda f: f.replace(0, np.nan).astype({"id": str}),
        lambda f: f.astype("category"),
        lambda f: f[["dam", "sire", "id"]].assign(born=2020),
        lambda f: f[["sire", "dam", "id"]].set_axis(["Sire", "Dam", "animal"], axis=1),
        lambda f: f.set_axis(["tree", "mother", "father"], axis=1),
    ],
)
def test_other_spellings_are_the_same_pedigree(rewrite):
    frame, A = tangled(1)
    assert_relationship(pedigree(rewrite(frame)), A)


def test_parents_without_a_row_are_added_and_counted():
    known = pedigree(table((5, 1, 2.0), (6, 1, np.nan)))
    assert known.labels.tolist() == [5, 6, 1, 2] and known.labels.dtype.kind == "i"
    assert "2 added as founders" in known.description
    assert known.to_frame().loc[5, 6] == 0.25


def test_founders_alone_are_unrelated():
    assert_allclose(pedigree(table(("a", None, None), (0, None, None))).to_frame(), np.eye(2))


def test_selfing_halves_heterozygosity():
    known = pedigree(table(*[(i + 1, i, i) for i in range(80)]))
    assert_allclose(known.inbreeding, 1 - 0.5 ** np.arange(80))
    assert np.isfinite(known.inverse.data).all()
    assert known.to_frame().iloc[-1, -1] == pytest.approx(2)


def test_a_deep_pedigree_needs_no_recursion():
    ids = np.arange(50_000, 0, -1)
    known = pedigree(pd.DataFrame({"id": ids, "sire": ids - 1, "dam": 0}))
    assert_allclose(known.block(np.array([0, 3])), [[1, 1 / 8], [1 / 8, 1]])


@pytest.mark.parametrize("parent", [".", -9, "unknown", "NA", "0.0", "A", "a "])
def test_a_doubtful_founder_is_a_warning(parent):
    with pytest.warns(ModelWarning, match="placeholder|nearly match") as caught:
        known = pedigree(table(("a", 0, 0), ("b", parent, "a")))
    assert known.notes == (str(caught[0].message),)


@pytest.mark.parametrize(
    "frame, message",
    [
        (table((3, 1, 2), (3, 1, 0), (4, 0, 0)), "1 ids have rows with different parents: 3"),
        (table(("a", "a", None)), "own parent: 'a'"),
        (table(("x", "a", 0), ("a", "f", "b"), ("b", "c", 0), ("c", "a", "f")), "next: 'a', 'b', 'c', 'a'"),
        (table((0, None, None), (1, 0, None)), "also an individual"),
        (table((1, 0, 0), (None, 1, 0)), "no id"),
        (table((1, 1e17, 0)), "as text"),
        (table((1, 0, 0)).set_index("id"), "reset_index"),
        (table(), "one or more rows"),
    ],
)
def test_faulty_pedigrees_are_refused(frame, message):
    with pytest.raises(ValueError, match=message):
        pedigree(frame)


GROUPED = table(("d", "c", "a"), ("a", "old", "old"), ("b", "new", None), ("c", "a", "b"))


def test_group_fractions_are_the_mean_of_the_parents():
    known = pedigree(GROUPED, groups=["new", "old"])
    expected = pd.DataFrame({"new": [0.125, 0, 0.5, 0.25], "old": [0.75, 1, 0, 0.5]}, list("dabc"))
    pd.testing.assert_frame_equal(known.group_fractions, expected)
    ungrouped = pedigree(GROUPED.replace(["old", "new"], None))
    assert_allclose(known.to_frame(), ungrouped.to_frame())
    assert ungrouped.group_fractions is None


@pytest.mark.parametrize("groups, message", [(["old", "odd"], "nobody's parent.*'odd'"), (["a"], "have a row")])
def test_faulty_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        pedigree(GROUPED, groups=groups)


def test_a_small_pedigree_compiles_nothing():
    script = (
        "import sys; from sommerpy import datasets; from sommerpy.relationship.pedigree import pedigree;"
        "pedigree(datasets.load('simulated_pedigree')).latent(); sys.exit('numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
