"""Approximate reliabilities, against dense inverses and the exact route."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import sommerpy as sp
from sommerpy.engines import iterative
from sommerpy.inference.approximate import errors
from sommerpy.inference.approximate.families import Families

PCG = {"solve": {"method": "pcg"}}
ANIMAL = "vsm(ism(id), Gu=A)"
TRAITS = "vsm(usm(trait), ism(id), Gu=A)"
SIGMA = np.array([[1.0, 0.5], [0.5, 2.0]])


@pytest.fixture(autouse=True)
def nothing_is_cheap(monkeypatch):
    monkeypatch.setattr(iterative, "MOST_PEV", 5)
    monkeypatch.setattr(errors, "SAMPLING_WORK", 2e5)


def animals(size=600):
    rng = np.random.default_rng(3)
    cohort = size // 4
    earlier = np.arange(size) // cohort * cohort - cohort + 1
    sire = np.where(earlier > 0, earlier + rng.integers(15, size=size), 0)
    dam = np.where(earlier > 0, earlier + rng.integers(50, cohort, size=size), 0)
    herd = [f"h{code}" for code in rng.integers(40, size=size)]
    frame = pd.DataFrame({"id": np.arange(size) + 1, "sire": sire, "dam": dam, "herd": herd})
    return frame.sample(frac=1, random_state=1, ignore_index=True)


def records(frame, repeats=1):
    rng = np.random.default_rng(4)
    data = pd.concat([frame[frame["dam"] > 0]] * repeats, ignore_index=True)
    n = len(data)
    trait = np.where(np.arange(n) < n // 2, "a", "b")
    data = data.assign(y=rng.normal(size=n), day=rng.uniform(5, 305, n), w=rng.uniform(0.5, 2, n), trait=trait)
    return data.assign(pe=data["id"], nurse=data["dam"]).sample(frac=0.85, random_state=2)


def both(random, covPar, A=None, repeats=1, fixed="y ~ herd", control=PCG, **options):
    frame = animals()
    context = {"A": sp.pedigree(frame) if A is None else A}
    model = sp.MixedModel.from_formula(fixed, records(frame, repeats), f"~ {random}", context=context, **options)
    return model.fit(covPar=covPar, control=control), model.fit(covPar=covPar)


def assert_close(found, expected, mean=0.015, largest=0.1):
    misses = np.abs(np.asarray(found - expected))
    assert misses.mean() < mean and misses.max() < largest


def assert_reliable(fit, exact, method="effective records and sampling", **limits):
    for term in exact.blups:
        with pytest.warns(sp.ModelWarning, match="approximate"):
            found = fit.reliability[term]
        assert_close(found, exact.reliability[term], **limits)
        assert found.attrs["approximation"]["method"] == method


def test_effective_records_are_exact_without_loops():
    """With full sibs, a reciprocal cross, selfing, unknown parents, and records that reach a parent."""
    sire = [0, 0, 0, 1, 1, 2, 1, 4, 8, 1, 0, 7]
    dam = [0, 0, 0, 2, 2, 1, 3, 4, 0, 0, 3, 0]
    A = sp.pedigree(pd.DataFrame({"id": range(1, 13), "sire": sire, "dam": dam}))
    families = Families(A.parents, A.variances, A.depths)
    rng = np.random.default_rng(1)
    H = np.zeros((3, 12, 3, 12))
    for i, parent in enumerate(families.parents[0]):
        z = np.zeros((3, 12))
        z[:, i] = rng.normal(size=3)
        z[:, parent] += rng.normal(size=3) * (parent >= 0)
        H += np.multiply.outer(z, z)
    everyone = np.arange(12)
    with_parents = np.hstack([H[:, everyone, :, p].transpose(1, 2, 0) * (p >= 0) for p in families.parents])
    found = families.error_blocks(np.einsum("aibi->abi", H), np.array([True, True, False]), with_parents)
    C = H.reshape(36, 36) + linalg.block_diag(A.inverse.toarray(), A.inverse.toarray(), np.eye(12))
    assert_allclose(found, np.einsum("aibi->abi", np.linalg.inv(C).reshape(H.shape)), atol=1e-9)


@pytest.mark.parametrize(
    ("random", "covPar", "options"),
    [
        (ANIMAL, [1.0, 2.0], {}),
        (f"{ANIMAL} + pe", [1.0, 0.5, 2.0], {"repeats": 3, "weights": "w"}),
        (f"{ANIMAL} + herd", [1.0, 0.5, 2.0], {"fixed": "y ~ day"}),
        ("strm(direct=id, maternal=dam, Gu=A) + nurse", [np.array([[1, -0.2], [-0.2, 0.5]]), 0.3, 2.0], {}),
        (TRAITS, [SIGMA, SIGMA], {"repeats": 2, "fixed": "y ~ trait:herd", "rcov": "~ vsm(usm(trait), ism(id))"}),
    ],
    ids=["animal", "repeated", "random herds", "maternal", "traits"],
)
def test_reliabilities_are_close(random, covPar, options):
    assert_reliable(*both(random, covPar, **options))


def test_sires_that_have_a_herd_to_themselves_are_not_known():
    fit, exact = both(ANIMAL, [1.0, 2.0], fixed="y ~ C(sire)")
    assert_reliable(fit, exact, largest=0.12)


@pytest.mark.parametrize("few_cells", [0, np.inf])
def test_groups_bring_their_own_error(monkeypatch, few_cells):
    monkeypatch.setattr("sommerpy.design.groups.FEW_CELLS", few_cells)
    frame = animals()
    lost = (frame["sire"] == 0) | (frame["id"] % 10 == 0)
    frame["sire"] = frame["sire"].mask(lost, -1 - frame["id"] % 3).mask(frame["id"] > 597, -4)
    frame["dam"] = frame["dam"].replace(0, -1)
    fit, exact = both(ANIMAL, [1.0, 2.0], sp.pedigree(frame, groups=[-1, -2, -3, -4]))
    assert_reliable(fit, exact)
    assert exact.pev[0].mean().item() > 2  # the last group, from which they are measured, is hardly known
    assert_close(fit.pev[0] / exact.pev[0], 1)


@pytest.mark.parametrize("markers", [100, 400])
def test_single_step(markers):
    A = sp.pedigree(animals())
    rng = np.random.default_rng(5)
    strands = rng.random((2, A.size, markers)) < 0.5
    for i in A.order[A.parents[0, A.order] >= 0]:
        for strand, parent in zip(strands, A.parents[:, i]):
            strand[i] = np.where(rng.random(markers) < 0.5, *strands[:, parent])
    calls = pd.DataFrame(strands.sum(axis=0), A.labels).sort_index()[-200:]
    assert_reliable(*both(TRAITS, [SIGMA, 2.0], sp.H_mat(A, sp.A_mat(calls)), repeats=2), mean=0.02, largest=0.15)


@pytest.mark.parametrize("control", [PCG, {"formulation": "sketch"}])
def test_any_other_matrix_is_sampled(control):
    A = sp.covariance(sp.pedigree(animals()).to_frame())
    assert_reliable(*both(ANIMAL, [1.0, 2.0], A, control=control), method="sampling")


def test_a_spatial_term_is_sampled():
    plots = pd.DataFrame([(row, col) for row in range(15) for col in range(12)], columns=["row", "col"])
    plots["y"] = np.random.default_rng(1).normal(size=len(plots))
    model = sp.MixedModel.from_formula("y ~ 1", plots, "~ vsm(ar1m(row), ar1m(col))")
    covPar = [[1.0, 0.7, 0.5], 1.0]
    assert_reliable(model.fit(covPar=covPar, control=PCG), model.fit(covPar=covPar), method="sampling")


@pytest.mark.parametrize("sigma", [np.ones((2, 2)), np.diag([1.0, 0.0]), SIGMA * np.outer([1e3, 1], [1e3, 1])])
def test_singular_and_uneven_covariances(sigma):
    assert_reliable(*both(TRAITS, [sigma, 2.0], repeats=2), mean=0.02, largest=0.15)


@pytest.mark.parametrize(
    ("random", "index"),
    [
        (TRAITS, {"weights": {"a": 2.0, "b": -1.0}}),
        ("vsm(usm(leg(day, 1)), ism(id), Gu=A)", {"at": {"day": range(10, 300)}}),
    ],
)
def test_an_index_uses_the_blocks(random, index):
    fit, exact = both(random, [SIGMA, 2.0], repeats=2)
    with pytest.warns(sp.ModelWarning, match="index are approximate"):
        found = sp.selection_index(fit, **index)
    expected = sp.selection_index(exact, **index)
    assert_close(found["reliability"], expected["reliability"])
    assert_close(found["std_error"] / expected["std_error"], 1)
    assert found.attrs["approximation"]["mean_error"] < 0.015


def test_the_fit_says_once_how_close_they_are(tmp_path):
    fit, exact = both(ANIMAL, [1.0, 2.0])
    with pytest.warns(sp.ModelWarning) as caught:
        found, pev = fit.reliability[0], fit.pev[0]
    assert len(caught) == 1
    claim = found.attrs["approximation"]
    assert claim == pev.attrs["approximation"] == fit.engineDiagnostics["reliability"][ANIMAL]
    assert claim["mean_error"] == pytest.approx(abs(found - exact.reliability[0]).mean().item(), rel=0.5)
    assert str(caught[0].message) in str(fit.summary())
    assert pickle.loads(pickle.dumps(fit.reliability))[0].attrs == found.attrs
    assert not exact.reliability[0].attrs
    fit.save(tmp_path / "fit")
    with warnings.catch_warnings(action="ignore"):
        assert_allclose(sp.load(tmp_path / "fit").reliability[0], found, atol=1e-3)


def test_a_fit_still_pickles_with_them():
    fit, _ = both(ANIMAL, [1.0, 2.0])
    with pytest.warns(sp.ModelWarning):
        found = fit.reliability[0]
    assert pickle.loads(pickle.dumps(fit)).reliability[0].equals(found)


def test_a_small_term_is_solved_for_at_known_covariances(monkeypatch):
    monkeypatch.setattr(iterative, "MOST_PEV", 5000)
    fit, exact = both(ANIMAL, [1.0, 2.0])
    assert_allclose(fit.reliability[0], exact.reliability[0], atol=1e-6)
    assert not fit.reliability[0].attrs
