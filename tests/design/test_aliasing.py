from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from sommerpy.design.fixed.formula import parse_fixed
from sommerpy.design.functions import model_scope
from sommerpy.linalg.sparse import elimination


def design(right, data):
    return parse_fixed(f"y ~ {right}", model_scope(data.assign(y=0.0), {})).design(data)


def exactly_independent(X):
    """The columns that the earlier ones do not span, in rational arithmetic."""
    basis, kept = [], []
    for column in X.T:
        v = np.array([Fraction(value) for value in column])
        for pivot, u in basis:
            v = v - v[pivot] * u if v[pivot] else v
        kept.append(bool(len(nonzero := np.flatnonzero(v))))
        if kept[-1]:
            basis.append((nonzero[0], v / v[nonzero[0]]))
    return kept


def ragged(seed, n):
    rng = np.random.default_rng(seed)
    herd, year = rng.integers(0, 9, n), rng.integers(1995, 2003, n)
    data = pd.DataFrame({"herd": herd.astype(str), "region": (herd // 3).astype(str), "year": year})
    data["a"], data["b"] = rng.choice(list("pqrs"), n, p=[0.1, 0.5, 0.3, 0.1]), rng.choice(list("tuvw"), n)
    data["x"], data["size"] = rng.integers(-40, 40, n) / 8, rng.integers(1, 99, 9)[herd]
    return data.assign(
        far=data["x"] + 2**20, tiny=data["x"] / 2**20, stamp=1_700_000_000 + 600 * rng.integers(0, 99, n)
    )


RIGHT_SIDES = [
    "a * b",
    "a:b + region:a",
    "herd + region + size",
    "size + region + herd + x",
    "region / herd",
    "herd * x",
    "herd + herd:far + tiny",
    "herd:far",
    "far + tiny + x + stamp",
    "0 + far + x + a",
    "0 + stamp + herd + size",
    "year + I(year^2) + I(year^3) + C(year)",
    "C(year) + year + I(year^2) + stamp",
    "a * stamp + b:stamp + a:b",
    "a * b * region",
    "a * (year + I(year^2))",
]


@pytest.mark.parametrize("always_dense", [0, 150])
@pytest.mark.parametrize("right", RIGHT_SIDES)
def test_the_later_columns_go_as_in_exact_arithmetic(right, always_dense, monkeypatch):
    monkeypatch.setattr(elimination, "ALWAYS_DENSE", always_dense)
    monkeypatch.setattr(elimination, "FLOPS_PER_SPARSE_ENTRY", 0)
    for seed, n in [(0, 25), (4, 40), (6, 25)]:
        data = ragged(seed, n)
        fixed = design(right, data)
        full = fixed.full_rows(data)[0].toarray()
        np.testing.assert_array_equal(fixed.X.toarray(), full[:, exactly_independent(full)])
        assert len(fixed.names) + len(fixed.aliased) == full.shape[1]
        assert fixed.restrict(sparse.csr_array(np.r_[full, full.mean(axis=0)[None]]))[1].all()


def test_aliasing_up_to_rounding():
    x, z, w = np.random.default_rng(0).normal(size=(3, 500))
    data = pd.DataFrame(
        {"far": x + 1e6, "x": x, "z": z * 1e-6, "sum": (0.1 * x + z / 3).round(9), "near": z + 1e-5 * w}
    )
    assert design("far + x + z + sum + near", data).aliased == ("x", "sum")


def test_an_empty_cell_and_means_over_it_are_not_estimable():
    grid = pd.DataFrame({"a": list("ppqqrr"), "b": list("ststst")})
    for empty in range(6):
        fixed = design("a * b", grid.drop(index=empty).reset_index(drop=True))
        assert len(fixed.aliased) == 1
        assert [reason is not None for reason in fixed.rows(grid)[1]] == [row == empty for row in range(6)]
        means = sparse.csr_array(np.kron(np.eye(3), [0.5, 0.5])) @ fixed.full_rows(grid)[0]
        assert list(fixed.restrict(means)[1]) == [level != empty // 2 for level in range(3)]


def test_an_offset_does_not_hide_that_a_row_is_not_estimable():
    data = pd.DataFrame({"herd": list("aabbcc"), "stamp": 1.7e9 + np.repeat([0, 600, 6000], 2)})
    fixed = design("herd + stamp", data)
    reasons = fixed.rows(pd.DataFrame({"herd": "b", "stamp": 1.7e9 + np.array([600, 660])}))[1]
    assert fixed.aliased == ("stamp",) and reasons[0] is None and "not estimable" in reasons[1]


def test_large_crossed_factors_lose_a_column_for_each_disconnected_part():
    rng = np.random.default_rng(0)
    herd = rng.integers(0, 3000, 40_000)
    sire = herd // 300 * 100 + rng.integers(0, 100, len(herd))
    fixed = design("C(herd) + C(sire)", pd.DataFrame({"herd": herd, "sire": sire}))
    assert fixed.aliased == tuple(f"C(sire)[T.{last}]" for last in range(199, 1000, 100))


def test_thousands_of_slopes_stay_sparse():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"herd": rng.integers(0, 3000, 12_000), "x": 1e6 + rng.normal(size=12_000)})
    fixed = design("C(herd) + C(herd):x", data)
    counts = data["herd"].value_counts().sort_index()
    assert fixed.aliased == tuple(f"C(herd)[{herd}]:x" for herd in counts.index[counts == 1])


def test_too_many_cells_are_refused():
    data = pd.DataFrame({"a": np.arange(2000), "b": np.arange(2000)})
    with pytest.raises(ValueError, match=r"C\(a\):C\(b\) has 4,000,000 columns"):
        design("0 + C(a):C(b)", data)
