"""A tuned H is on the base of its pedigree."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sommerpy as sp

A = sp.pedigree(sp.datasets.load("simulated_pedigree"))
MARKERS = sp.datasets.load("simulated_markers")[::-2]


def means(frame):
    return np.diag(frame).mean(), frame.to_numpy().mean()


@pytest.mark.parametrize(
    "G",
    [
        sp.A_mat(MARKERS),
        sp.grm_matrix(MARKERS, freq=np.full(300, 0.5)),
        sp.APY(sp.A_mat(MARKERS), MARKERS.index[:30]),
        sp.covariance([[1.7]], labels=MARKERS.index[:1]),
    ],
)
@pytest.mark.parametrize("blend", [0, 0.05, 1])
def test_the_genotyped_have_the_means_of_the_pedigree(G, blend):
    H = sp.H_mat(A, G, blend)
    assert means(H.submatrix(G.labels)) == pytest.approx(means(A.submatrix(G.labels)))
    assert H.has_base


def test_the_origin_and_the_scale_of_an_unblended_g_do_not_matter():
    G = sp.A_mat(MARKERS).to_frame()
    first, second = (sp.H_mat(A, sp.covariance(K), blend=0).to_frame() for K in (G, 0.4 + 3 * G))
    assert_allclose(first, second, atol=1e-8)


def test_a_g_that_no_shift_can_tune_is_centred_first():
    rng = np.random.default_rng(0)
    founders = pd.DataFrame({"id": np.arange(1, 61), "sire": 0, "dam": 0})
    markers = pd.DataFrame(rng.binomial(2, 0.15, (60, 100)), founders["id"])
    far = sp.grm_matrix(markers, freq=np.full(100, 0.5))
    own = sp.A_mat(markers)
    rescaled = sp.covariance(own.to_frame() * own.scale / far.scale)
    assert_allclose(sp.H_mat(founders, far).to_frame(), sp.H_mat(founders, rescaled).to_frame(), atol=1e-9)


def test_the_superiority_of_genotyped_offspring_is_not_taken_for_zero():
    """Their mean has the variance that the pedigree gives it, so its BLUP is the pedigree's."""
    rng = np.random.default_rng(0)
    family = pd.DataFrame({"id": range(3, 43), "sire": 1, "dam": 2})
    records = pd.DataFrame({"id": range(1, 83), "y": np.r_[1, 1, np.full(40, 2), np.zeros(40)]})
    ped = sp.pedigree(pd.concat([family, pd.DataFrame({"id": range(43, 83), "sire": 0, "dam": 0})]))
    G = sp.A_mat(pd.DataFrame(rng.binomial(2, 0.5, (40, 400)), family["id"]))

    def superiority(K):
        fit = sp.mmes("y ~ 1", "~ vsm(ism(id), Gu=K)", data=records, covPar=[1, 1], context={"K": K})
        return fit.blups[0].loc[family["id"], "effect"].mean()

    assert superiority(sp.H_mat(ped, G)) == pytest.approx(superiority(ped))
    assert superiority(sp.H_mat(ped, G, tune=False)) < 0.5 * superiority(ped)
