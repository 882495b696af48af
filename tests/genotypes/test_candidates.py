"""New individuals are matched to the markers and the alleles of a training set."""

import numpy as np
import pandas as pd
import pytest
from marker_tables import M, several_slabs, with_call  # noqa: F401
from numpy.testing import assert_allclose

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


def test_plink_files_carry_their_alleles(build, tmp_path):
    bed = pytest.importorskip("bed_reader")

    def written(name, alleles):
        properties = {"iid": list(M.index), "sid": list(M.columns), "allele_1": alleles}
        bed.to_bed(tmp_path / name, with_call(np.nan).to_numpy(copy=True), properties=properties)
        return bed.open_bed(tmp_path / name)

    G = build(written("training.bed", ["A"] * 300))
    assert_allclose(G.to_frame(), A_mat(with_call(np.nan)).to_frame())
    assert len(G.centre(written("same.bed", ["A"] * 300))) == len(M)
    with pytest.raises(ValueError, match="1 markers.*m001"):
        G.centre(written("new.bed", ["G"] + ["A"] * 299))


def test_a_plink_file_names_the_allele_that_it_is_read_by(build, tmp_path):
    bed = pytest.importorskip("bed_reader")
    properties = {"iid": list(M.index), "sid": list(M.columns), "allele_1": ["A"] * 300, "allele_2": ["G"] * 300}
    bed.to_bed(tmp_path / "calls.bed", M.to_numpy(float, copy=True), properties=properties)
    first = build(bed.open_bed(tmp_path / "calls.bed"))
    second = build(bed.open_bed(tmp_path / "calls.bed", count_A1=False))
    assert set(first.alleles) == {"A"} and set(second.alleles) == {"G"}
    assert_allclose(second.frequencies, 1 - first.frequencies)


def test_training_markers_that_share_a_name_cannot_be_matched():
    G = grm_matrix(M.rename(columns={"m002": "m001"}))
    with pytest.raises(ValueError, match="names repeat: 'm001'"):
        G.centre(M)
