"""A single step without a matrix over the genotyped, against the dense one."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.base import memory
from sommerpy.genotypes.packed import PackedCalls
from sommerpy.relationship import mixture
from sommerpy.relationship.low_rank_step import LowRankStep
from sommerpy.relationship.single_step import DenseStep
from sommerpy.results.saving import matrices

PCG = {"solve": {"method": "pcg", "tol": 1e-11}}


def herd(cohort, count, groups=()):
    """Four generations, with genes dropped through them. Most of the last two are genotyped, in no order."""
    rng = np.random.default_rng(0)
    strands = [rng.random((cohort, 2, count)) < rng.uniform(0.2, 0.8, count)]
    parents = [rng.choice(groups or [0], (2, cohort))]
    for first in range(1, 3 * cohort, cohort):
        chosen = np.array([rng.integers(cohort // 20, size=cohort), rng.integers(cohort // 2, cohort, size=cohort)])
        gametes = [np.where(rng.random((cohort, count)) < 0.5, *strands[-1][p].swapaxes(0, 1)) for p in chosen]
        strands.append(np.stack(gametes, axis=1))
        parents.append(first + chosen)
    ids = np.arange(1, 4 * cohort + 1)
    sire, dam = np.hstack(parents)
    markers = pd.DataFrame(np.vstack(strands).sum(axis=1, dtype=np.int8), ids)
    A = sp.pedigree(pd.DataFrame({"id": ids, "sire": sire, "dam": dam}), groups=groups or None)
    data = pd.DataFrame({"id": ids, "y": markers @ rng.normal(0, 0.2, count) + rng.normal(size=len(ids))})
    return A, markers[2 * cohort :].sample(frac=0.75, random_state=0), data


def fitted(H, data, **options):
    return sp.mmes("y ~ 1", "~ vsm(ism(id), Gu=H)", data=data, context={"H": H}, **options)


def written_out(G):
    return sp.covariance(G.to_frame())


@pytest.mark.parametrize("core", [None, 30])
@pytest.mark.parametrize("control", [None, PCG])
def test_breeding_values_with_groups_are_those_of_the_dense_form(core, control):
    A, markers, data = herd(300, 60, groups=[-1, -2])
    G = sp.APY(sp.A_mat(markers), core) if core else sp.A_mat(markers)
    H, dense = sp.H_mat(A, G), sp.H_mat(A, written_out(G))
    assert (type(H), type(dense)) == (LowRankStep, DenseStep)
    found = fitted(H, data, covPar=[1, 1], control=control)
    assert_allclose(found.blups[0], fitted(dense, data, covPar=[1, 1]).blups[0], atol=1e-7)


def test_estimates_and_errors_are_those_of_the_dense_form():
    A, markers, data = herd(80, 40)
    G = sp.A_mat(markers)
    found, expected = (fitted(sp.H_mat(A, K, omega=0.8), data) for K in (G, written_out(G)))
    assert found.llf == pytest.approx(expected.llf, abs=1e-7)
    assert_allclose(found.reliability[0], expected.reliability[0], atol=1e-6)


@pytest.mark.parametrize("core", [None, 30])
@pytest.mark.parametrize("frequencies", [None, 0.5])
@pytest.mark.parametrize("options", [{}, {"tau": 1.3, "omega": 0.7}, {"blend": 0.2, "tune": False}])
def test_errors_among_the_genotyped_are_close(options, frequencies, core):
    A, markers, _ = herd(200, 100)
    G = sp.A_mat(markers, frequencies=frequencies)
    G = sp.APY(G, core) if core else G
    H, dense = sp.H_mat(A, G, **options), sp.H_mat(A, written_out(G), **options)
    H22 = dense.block(dense.genotyped)
    weights = np.random.default_rng(0).choice([0, 0.4, 5], G.size)
    expected = np.linalg.inv(np.linalg.inv(H22) + np.diag(weights)).diagonal()
    assert_allclose(dense.genotyped_errors(weights), expected)
    assert_allclose(dense.rough_variances[dense.genotyped], H22.diagonal())
    # As reliabilities. What is approximated grows with blend, and with 1 − omega under APY.
    found = H.genotyped_errors(weights) / H.rough_variances[H.genotyped]
    misses = np.abs(found - expected / H22.diagonal())
    mean, most = (0.025, 0.15) if options else (0.01, 0.04)
    assert misses.mean() < mean and misses.max() < most
    assert H.has_base == dense.has_base


def test_nothing_has_the_square_of_the_genotyped(monkeypatch):
    A, markers, data = herd(2000, 30)
    fitted(sp.H_mat(A, sp.A_mat(markers)), data, covPar=[1, 1], control=PCG)  # loads what is compiled
    tracemalloc.start()
    H = sp.H_mat(A, sp.A_mat(markers))
    sp.marker_effects(fitted(H, data, covPar=[1, 1], control=PCG)).score(markers)
    H.has_base, H.split_precision().log_det(), H.genotyped_errors(np.ones(len(markers)))
    H.sample(2, np.random.default_rng(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(markers) ** 2 / 4

    monkeypatch.setattr(memory, "available_bytes", lambda: 2**27)
    with pytest.raises(ValueError, match="memory.*pcg"):
        fitted(H, data, covPar=[1, 1], control={"formulation": "henderson"})


@pytest.mark.parametrize("source", ["frame", "fractions", "dask", "plink"])
def test_packed_calls_give_the_same_h(source, monkeypatch, tmp_path):
    A, markers, _ = herd(40, 37)
    markers = markers.mask(np.random.default_rng(0).random(markers.shape) < 0.05)
    markers = 0.9 * markers if source == "fractions" else markers
    calls = markers
    if source == "dask":
        calls = pytest.importorskip("dask.array").from_array(markers.to_numpy(), chunks=(25, 10))
    if source == "plink":
        bed_reader = pytest.importorskip("bed_reader")
        bed_reader.to_bed(tmp_path / "herd.bed", markers.to_numpy())
        calls = bed_reader.open_bed(tmp_path / "herd.bed")
    G = sp.grm_matrix(calls, labels=markers.index)
    assert isinstance(PackedCalls.of(G.Z), PackedCalls) == (source != "fractions")
    monkeypatch.setattr(mixture, "WORTH_PACKING", 0)
    V = np.random.default_rng(0).normal(size=(G.size, 3))
    found, expected = (sp.H_mat(A, K).split_precision() for K in (G, written_out(sp.A_mat(markers))))
    assert_allclose(found.block_times(V), expected.block_times(V), atol=1e-9)


def test_an_h_that_was_saved_without_its_g_still_serves():
    A, markers, data = herd(20, 60)
    H = sp.H_mat(A, sp.A_mat(markers))
    tag, parts = matrices.parts(H)
    del parts["genomic"], parts["blend"]
    fit = fitted(matrices.build(tag, parts), data, covPar=[1, 1], control=PCG)
    assert_allclose(fit.blups[0], fitted(H, data, covPar=[1, 1]).blups[0], atol=1e-8)
    with pytest.raises(ValueError, match="does not hold its G"):
        sp.marker_effects(fit, markers)


def test_a_random_core_follows_its_seed_and_not_the_order_of_the_rows():
    markers = herd(40, 37)[1]

    def core(markers, **options):
        G = sp.APY(sp.A_mat(markers), 10, **options)
        return set(G.labels[G.core])

    assert len(core(markers)) == 10
    assert core(markers) == core(markers[::-1]) != core(markers, seed=1)
