"""Separation, against one plain linear programme for each question."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import linprog

import sommerpy as sp
from sommerpy.design.build import build_design
from sommerpy.glmm.separation import find_separation

FORMULAS = ["a", "a + b", "a * b", "x", "a + x", "a * x", "a + b + x + z", "0 + a + a:z + b", "x * z", "b + x + I(x^2)"]


def design_of(data, right, **arguments):
    return build_design(f"y ~ {right}", data, context={}, **arguments)


def random_case(seed):
    """Whole numbers, so that ties are common and the brute force has no doubtful answers."""
    rng = np.random.default_rng(seed)
    n = rng.integers(8, 50)
    data = pd.DataFrame(
        {
            "y": rng.normal(size=n),
            "a": rng.choice(list("pqrst"), n),
            "b": rng.choice(list("uvw"), n),
            "x": rng.integers(-3, 4, n),
            "z": rng.integers(-20, 20, n),
        }
    )
    right = FORMULAS[seed % len(FORMULAS)]
    X = design_of(data, right).fixed.X.toarray()
    eta = X @ (rng.normal(size=X.shape[1]) / abs(X).max(axis=0)) * rng.choice([1, 4, 20]) + rng.normal(size=n)
    lower, upper = [(0, 0), (0, np.inf), (-1, 1)][rng.integers(3)]
    return data, right, X, (eta > upper) * 1 - (eta < lower)


def reaches(X, ends, row):
    """Whether some direction makes row·d positive."""
    A = ends[:, None] * X
    still = X[ends == 0]
    bound = np.append(np.zeros(len(X)), 1)
    found = linprog(-row, np.vstack([-A, row]), bound, still, np.zeros(len(still)), bounds=(None, None))
    return found.fun < -0.5


def check_direction(found, X, ends):
    moves = X @ found.direction
    assert (ends * moves)[found.rows].min() > 0.999
    assert (abs(moves) <= 1e-9 * (abs(X) @ abs(found.direction)).max())[~found.rows].all()


@pytest.mark.parametrize("seed", range(60))
def test_random_designs_match_brute_force(seed):
    data, right, X, ends = random_case(seed)
    rows = np.array([reaches(X, ends, end * x) for end, x in zip(ends, X)])
    rng = np.random.default_rng(seed)
    L = np.vstack([np.eye(X.shape[1]), X[:4], X[:4] - X[4:8], X[:4] + 2 * X[4:8]])
    rises, falls = (np.array([reaches(X, ends, sign * row) for row in L]) for sign in (1, -1))
    limits = np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf])
    for units in (np.ones(X.shape[1]), 10 ** rng.uniform(-9, 9, X.shape[1])):
        found = find_separation(sparse.csr_array(X * units), ends)
        assert (found is None) == (not rows.any())
        if found:
            np.testing.assert_array_equal(found.rows, rows)
            np.testing.assert_array_equal(found.limits(sparse.csr_array(L * units)), limits)
            check_direction(found, X * units, ends)

    if "a:z" not in right:  # where an offset would change the model
        far = design_of(data.assign(x=data["x"] + 2000, z=data["z"] * 0.1 + 50), right).fixed.X
        found = find_separation(far, ends)
        np.testing.assert_array_equal(found.rows if found else False, rows)


@pytest.mark.parametrize("gap, separated", [(1e-7, 5002), (0.0, 5000), (-1e-7, 0)])
@pytest.mark.parametrize("origin, unit", [(0, 1), (1.7e9, 1e8), (0, 1e-12)])
def test_a_covariate_separates_unless_two_records_overlap(gap, separated, origin, unit):
    x = np.r_[np.random.default_rng(1).normal(size=5000), 0, gap]
    ends = np.r_[np.sign(x[:-2]), -1, 1]
    found = find_separation(sparse.csr_array(np.column_stack([np.ones(len(x)), origin + unit * x])), ends)
    assert (found.rows.sum() if found else 0) == separated


def herds(empty, full=(), count=400):
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"herd": np.repeat(np.arange(count), 30), "x": rng.normal(size=30 * count)})
    data["y"] = (rng.normal(size=len(data)) + data["x"] > 1) * 1
    data.loc[::30, "y"] = 1
    data.loc[1::30, "y"] = 0
    data.loc[data["herd"].isin(empty), "y"] = 0
    data.loc[data["herd"].isin(full), "y"] = 1
    return data


def separation_of(design):
    y = design.response.values
    return find_separation(design.fixed.X, (y == y.max()) * 1 - (y == 0))


@pytest.mark.parametrize("right", ["C(herd)", "C(herd) + x"])
def test_many_empty_levels_are_found_and_named_with_the_reference_among_them(right):
    data = herds(range(0, 400, 2), [7])
    design = design_of(data, right)
    found = separation_of(design)
    np.testing.assert_array_equal(found.rows, (data["herd"] % 2 == 0) | (data["herd"] == 7))
    limits = found.limits(sparse.eye_array(design.fixed.X.shape[1]))
    np.testing.assert_array_equal(limits, [-np.inf, *[np.inf, np.nan] * 199, np.inf, 0][: len(limits)])
    np.testing.assert_array_equal(found.limits(design.fixed.X), np.where(found.rows, found.ends * np.inf, 0))
    note = found.note(design)
    assert "y is 0 in every record of 200 levels of herd (0, 2, 4, 6, 8, ...)" in note
    assert "1 in every record of 1 level of herd (7)" in note
    assert "6,030 records" in note
    assert "400 effects" in note
    assert len(note) < 550


def test_cells_and_classes_are_named():
    data = pd.DataFrame({"a": list("ppqq") * 3, "b": list("uv") * 6, "y": [0, 1, 2, 2, 1, 0, 1, 2, 2, 2, 0, 2]})
    data["y"] = pd.Categorical.from_codes(data["y"], ["easy", "hard", "vet"], ordered=True)
    design = design_of(data, "a * b", scores=True)
    note = separation_of(design).note(design)
    assert "y is 'vet' in every record of 1 level of a:b ('q:v')" in note
    assert "1 effect infinite or undetermined ('a[T.q]:b[T.v]')" in note
    assert separation_of(design_of(data, "a + b", scores=True)) is None


def test_a_covariate_names_no_level_and_complete_separation_is_refused():
    data = pd.DataFrame({"x": [1, 2, 3, 3, 4, 5], "y": [0, 0, 0, 1, 1, 1]})
    design = design_of(data, "x")
    assert separation_of(design).note(design).startswith("Separation: the fixed effects predict 4 records exactly")
    with pytest.raises(ValueError, match="Complete separation.*'x'"):
        sp.mmes("y ~ x", data=data.drop(2), family=sp.Ordinal())


def test_no_fixed_effects_or_no_ends_separate_nothing():
    assert find_separation(sparse.csr_array((3, 0)), np.array([-1, 1, 1])) is None
    assert find_separation(sparse.csr_array(np.eye(3)), np.zeros(3)) is None
