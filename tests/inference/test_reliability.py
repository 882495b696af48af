"""Reliabilities with unknown-parent groups, against the pseudo-inverse of the full mixed-model equations."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sommerpy as sp

GROUPS = ["local", "import", "rare"]


def herd():
    """Twenty founders of three groups, and their offspring, of whom the last five have no record."""
    rng = np.random.default_rng(4)
    origin = ["rare"] + ["import"] * 6 + ["local"] * 13
    sires = [*origin, *rng.integers(1, 9, 40)]
    dams = [*origin, *rng.integers(9, 21, 40)]
    pedigree = pd.DataFrame({"id": range(1, 61), "sire": sires, "dam": dams})
    records = pd.DataFrame({"id": np.tile(range(21, 56), 2), "trait": np.repeat(["a", "b"], 35)})
    return pedigree, records.assign(y=rng.normal(size=70), x=rng.normal(size=70))[3:]


PEDIGREE, RECORDS = herd()


def fit(A, fixed="y ~ x", term="vsm(ism(id), Gu=A)", covPar=(0.8, 1.0), records=RECORDS):
    return sp.mmes(fixed, term, data=records, covPar=list(covPar), context={"A": A})


@pytest.mark.parametrize("fixed", ["y ~ x", "y ~ 0 + x"])
def test_groups_are_measured_from_the_records_unless_the_data_give_their_level(fixed):
    A = sp.pedigree(PEDIGREE, groups=GROUPS)
    Q, K = A.group_fractions.to_numpy(), 0.8 * A.to_frame().to_numpy()
    Z = np.equal.outer(RECORDS["id"].to_numpy(), A.labels.to_numpy()).astype(float)
    has_intercept = "0" not in fixed
    W = np.column_stack([np.full(len(Z), has_intercept), RECORDS["x"], Z @ Q, Z])
    C = W.T @ W
    C[5:, 5:] += np.linalg.inv(K)
    D = np.hstack([np.zeros((60, 2)), Q - has_intercept * (Z @ Q).mean(axis=0), np.eye(60)])
    expected = 1 - np.diag(D @ np.linalg.pinv(C) @ D.T) / np.diag(K)
    assert_allclose(fit(A, fixed).reliability[0]["effect"], expected.clip(0), atol=1e-9)
    assert expected.max() > 0.3


def with_an_unrecorded_group(order):
    pedigree = pd.concat([PEDIGREE, pd.DataFrame({"id": [61], "sire": 2, "dam": "new"})])
    return fit(sp.pedigree(pedigree, groups=[group.replace("rare", "new") for group in order] + ["rare"])).reliability[
        0
    ]


def with_a_covariate_that_the_groups_span(order):
    A = sp.pedigree(PEDIGREE, groups=order)
    share = A.group_fractions.loc[RECORDS["id"], "import"].to_numpy()
    return fit(A, "y ~ trait + share", records=RECORDS.assign(share=2000 + 100 * share)).reliability[0]


def in_single_step(order):
    markers = pd.DataFrame(np.random.default_rng(0).binomial(2, 0.4, (15, 80)), range(46, 61))
    return fit(sp.H_mat(sp.pedigree(PEDIGREE, groups=order), sp.A_mat(markers))).reliability[0]


def two_traits(order):
    covariances = [[[1.0, 0.4], [0.4, 0.7]], 1.0]
    return fit(sp.pedigree(PEDIGREE, groups=order), "y ~ trait", "vsm(usm(trait), ism(id), Gu=A)", covariances)


def of_an_index(order):
    return sp.selection_index(two_traits(order), {"a": 1, "b": 2})["reliability"].sort_index()


@pytest.mark.parametrize(
    "reliabilities",
    [
        with_an_unrecorded_group,
        with_a_covariate_that_the_groups_span,
        in_single_step,
        lambda order: two_traits(order).reliability[0],
        of_an_index,
    ],
)
def test_the_order_of_the_groups_does_not_matter(reliabilities):
    first, *others = (reliabilities(list(order)) for order in list(permutations(GROUPS))[::2])
    assert first.to_numpy().max() > 0.3
    for other in others:
        assert_allclose(other, first, atol=1e-8)


def test_an_index_of_one_trait_is_as_reliable_as_the_trait():
    both = two_traits(GROUPS)
    assert_allclose(sp.selection_index(both, {"b": 3})["reliability"].sort_index(), both.reliability[0]["b"], atol=1e-9)
