"""New individuals are matched to the markers and the alleles of a training set."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from marker_tables import M, plink_file, several_slabs, with_call  # noqa: F401
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.genotypes.alleles import Alleles
from sommerpy.relationship.lazy import grm_matrix
from sommerpy.relationship.markers import A_mat


@pytest.fixture(params=[A_mat, grm_matrix])
def build(request):
    return request.param


def test_new_candidates_are_matched_by_name_and_centred_by_the_training_set(build):
    G = build(M[:100])
    new = M[100:].astype(float)
    new.iloc[0, 0] = np.nan
    expected = (new - M[:100].mean()).fillna(0)[G.marker_names]
    for table in (new, new.iloc[:, ::-1].assign(other="x"), new - 1):
        pd.testing.assert_frame_equal(G.centre(table), expected)
    Z = G.centre(M[:100])
    assert_allclose(Z @ Z.T / G.scale, G.to_frame(), atol=1e-12)


def test_one_line_or_one_family_is_not_taken_for_swapped_alleles(build):
    G = build(M[:100])
    for first in range(100, 150, 5):
        for new in (M[first : first + 1], M[first : first + 5], 2 * (M[first : first + 1] // 2)):
            assert len(G.centre(new)) == len(new)


def test_mismatched_candidates_are_refused(build):
    G = build(M[::2])
    new = M[1::2]
    rare = G.frequencies[G.frequencies > 0].idxmin()
    for table, message in [
        (new.drop(columns="m002"), "1 of the training markers are missing.*m002"),
        (new.T, "transposed"),
        (2 - new, "another allele"),
        (new.assign(**{rare: 2 - new[rare]}), f"1 markers.*{rare}"),
    ]:
        with pytest.raises(ValueError, match=message):
            G.centre(table)


def named(table, alleles):
    table = table.copy()
    table.attrs["alleles"] = dict(zip(table.columns, alleles))
    return table


SWAPPED = np.arange(300) % 3 == 0
NEW = with_call(np.nan)[:20]
RECODED = (2 * SWAPPED - NEW).abs()
FIRST, SECOND = np.where(SWAPPED, "G", "A"), np.where(SWAPPED, "A", "G")


@pytest.mark.parametrize(
    "training",
    [
        lambda folder: plink_file(folder, M[20:]),
        lambda _: named(M[20:], ["A"] * 300),
        lambda _: named(M[20:], [("a", "g")] * 300),
    ],
)
@pytest.mark.parametrize(
    "candidates",
    [
        lambda folder: plink_file(folder, NEW, count_A1=False),
        lambda folder: plink_file(folder, RECODED, allele_1=FIRST, allele_2=SECOND),
        lambda folder: plink_file(folder, RECODED, allele_1=FIRST, allele_2=SECOND, count_A1=False),
        lambda folder: grm_matrix(plink_file(folder, RECODED, allele_1=FIRST, allele_2=SECOND)),
        lambda _: named(RECODED, FIRST).iloc[:, ::-1],
        lambda _: named(RECODED - 1, zip(FIRST, SECOND)),
    ],
)
def test_candidates_are_recoded_by_their_named_alleles(build, training, candidates, tmp_path):
    G = build(training(tmp_path))
    expected = (NEW - M[20:].mean()).fillna(0)[G.marker_names]
    assert_allclose(G.centre(candidates(tmp_path)), expected, atol=1e-12)


@pytest.mark.parametrize(
    "alleles, call, copies",
    [(("0", "G"), 0, 0), (("0", "A"), 0, 2), ((".", "A"), 0, 2), (("G", "0"), 2, 0), (("A", "0"), 2, 2)],
)
def test_an_allele_that_nobody_carries_needs_no_name(alleles, call, copies):
    G = A_mat(named(pd.DataFrame({"m": [0, 1, 2, 1]}), [("A", "G")]))
    assert G.centre(named(pd.DataFrame({"m": [call]}), [alleles])).iloc[0, 0] == copies - 1


def test_alleles_may_be_called_0_and_1():
    G = A_mat(named(pd.DataFrame({"m": [0, 1, 2, 1]}), [1]))
    assert G.centre(named(pd.DataFrame({"m": [2, 1]}), [0]))["m"].tolist() == [-1, 0]


@pytest.mark.parametrize(
    "old, new",
    [(("A", "G"), ("T", "C")), (("A", "G"), ("A", "C")), (("A", "G"), "C"), ("A", ("C", "G")), ("A", "T")],
)
def test_alleles_that_cannot_be_matched_are_refused(old, new):
    table = pd.DataFrame({"m": [0, 1, 2, 1]})
    with pytest.raises(ValueError, match=r"1 markers \('m'\) cannot be matched"):
        A_mat(named(table, [old])).centre(named(table, [new]))


def test_naming_both_alleles_settles_a_and_t():
    table = pd.DataFrame({"m": [0, 1, 2, 1]})
    assert A_mat(named(table, [("A", "T")])).centre(named(table, ["T"]))["m"].tolist() == [1, 0, -1, 0]


def test_names_that_fit_no_marker_are_refused():
    table = M.copy()
    table.attrs["alleles"] = ["A"] * 300
    with pytest.raises(ValueError, match="must map the names of markers"):
        A_mat(table)


def test_a_plink_file_holds_dosages_whatever_the_training_coding(tmp_path):
    new = M[:3].clip(upper=1)
    G = A_mat(M - 1)
    assert_allclose(G.centre(plink_file(tmp_path, new)), (new - M.mean())[G.marker_names])


def test_a_saved_fit_keeps_both_alleles(tmp_path):
    G = A_mat(named(M[20:], [("A", "T")] * 300))
    records = pd.DataFrame({"id": G.labels, "y": np.sin(np.arange(130))})
    fit = sp.mmes("y ~ 1", "~ vsm(ism(id), Gu=G)", data=records, covPar=[1, 1], context={"G": G})
    fit.save(tmp_path / "saved.fit")
    scores = sp.marker_effects(sp.load(tmp_path / "saved.fit")).score(named(2 - NEW, ["T"] * 300))
    assert_allclose(scores, sp.marker_effects(fit).score(NEW))


def test_the_single_names_of_an_old_fit_are_not_trusted_against_the_frequencies():
    G = A_mat(M)
    as_saved = Alleles(pd.Index(["A"] * len(G.centres)), None)
    old = replace(G, genotypes=replace(G.genotypes, alleles=as_saved))
    assert_allclose(old.centre(named(2 - M, [("G", "A")] * 300)), G.centre(M))
    with pytest.raises(ValueError, match="Build G again"):
        old.centre(named(M, [("G", "A")] * 300))


def test_a_plink_file_names_the_allele_that_it_is_read_by(build, tmp_path):
    first = build(plink_file(tmp_path, M))
    second = build(plink_file(tmp_path, M, count_A1=False))
    assert set(first.alleles) == {"A"} and set(second.alleles) == {"G"}
    assert_allclose(second.frequencies, 1 - first.frequencies)


def test_training_markers_that_share_a_name_cannot_be_matched():
    G = grm_matrix(M.rename(columns={"m002": "m001"}))
    with pytest.raises(ValueError, match="names repeat: 'm001'"):
        G.centre(M)
