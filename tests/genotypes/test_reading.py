"""Codings, ploidies and missing calls, and the tables that are refused."""

import numpy as np
import pandas as pd
import pytest
from marker_tables import M, several_slabs, with_call  # noqa: F401
from numpy.testing import assert_allclose

from sommerpy.relationship.lazy import grm_matrix
from sommerpy.relationship.markers import A_mat, D_mat


@pytest.mark.parametrize("build", [A_mat, D_mat])
@pytest.mark.parametrize(
    "recoded",
    [
        M - 1,
        M - 1.0,
        M.astype("int8"),
        M.astype("uint8"),
        M.astype("Int64"),
        M.astype(object),
        M.assign(m007=2 - M.m007),
    ],
)
def test_the_coding_does_not_matter(build, recoded):
    assert_allclose(build(recoded).to_frame(), build(M).to_frame(), atol=1e-12)


def test_an_ambiguous_coding_must_be_stated():
    inbred = M // 2
    with pytest.raises(ValueError, match="ambiguous"):
        A_mat(inbred)
    assert_allclose(A_mat(inbred, coding="binary").to_frame(), A_mat(2 * inbred).to_frame())
    assert_allclose(A_mat(inbred, coding="centred").to_frame(), A_mat(inbred + 1).to_frame())
    with pytest.raises(ValueError, match="heterozygous"):
        D_mat(2 * inbred)


@pytest.mark.parametrize("ploidy", [1, 3, 4])
@pytest.mark.parametrize("fractional", [False, True])
def test_dosages_of_any_ploidy(ploidy, fractional):
    dosages = np.random.default_rng(1).uniform(0, ploidy, (30, 50)).round(3 * fractional)
    p = dosages.mean(axis=0) / ploidy
    expected = (dosages - ploidy * p) @ (dosages - ploidy * p).T / (ploidy * p @ (1 - p))
    for shift in (0, ploidy / 2):
        assert_allclose(A_mat(pd.DataFrame(dosages - shift), ploidy=ploidy).to_frame(), expected, atol=1e-12)


def test_later_edits_do_not_reach_the_relationship():
    calls = M.to_numpy("int8", copy=True)
    G = A_mat(pd.DataFrame(calls, copy=False))
    calls[:] = 0
    assert_allclose(G.to_frame(), A_mat(M).to_frame())


@pytest.mark.parametrize(
    "markers, message",
    [
        (with_call(-9), "m006.*-9"),
        (with_call(-1), "m006.*-1"),
        (with_call(3), "m006.*ploidy"),
        (with_call(np.inf), "m006"),
        (with_call("AT"), "text.*m006"),
        (M.reset_index(), "'id' are not markers"),
        (M.assign(SEX=1), "'SEX' are not markers"),
        (M.reindex([*M.index, "blank"]), "no call.*'blank'"),
        (M.iloc[[0, 1, 1]], "repeat: 'L002'"),
        (0 * M + 2, "none of the 300"),
        (M.to_numpy(), "ids in its index"),
    ],
)
def test_faulty_tables_are_refused(markers, message):
    with pytest.raises(ValueError, match=message):
        A_mat(markers)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float32", "Int8", object])
@pytest.mark.parametrize("build, shift", [(A_mat, 0), (A_mat, 1), (grm_matrix, 0)])
def test_minus_127_is_missing_and_whole_calls_take_a_byte(build, shift, dtype):
    holed = with_call(np.nan)
    G = build((holed - shift).fillna(-127).astype(dtype))
    assert_allclose(G.to_frame(), A_mat(holed.fillna(holed.mean())).to_frame(), atol=1e-12)
    assert "1 missing calls" in G.description
    assert G.genotypes.calls.read().itemsize == 1


@pytest.mark.parametrize("build", [A_mat, grm_matrix])
@pytest.mark.parametrize("table", [with_call(np.nan), with_call(-127), 0.9 * with_call(np.nan), M.astype("int8")])
def test_the_table_is_left_as_it_was(build, table):
    before = table.copy()
    build(table)
    pd.testing.assert_frame_equal(table, before)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "float32", bool])
@pytest.mark.parametrize("only_some_chunks", [False, True])
def test_masked_calls_are_missing_in_a_dask_array(dtype, only_some_chunks):
    da = pytest.importorskip("dask.array")
    calls = M.to_numpy().astype(dtype)
    mask = np.random.default_rng(0).random(M.shape) < 0.2
    mask[:75] = False
    chunked = da.ma.masked_array(da.from_array(calls, chunks=(75, 100)), mask)
    if only_some_chunks:
        chunked = da.concatenate([da.from_array(calls[:75], chunks=(75, 100)), chunked[75:]])
    expected = grm_matrix(np.where(mask, np.nan, calls)).toarray()
    G = grm_matrix(chunked)
    assert_allclose(G.toarray(), expected, atol=1e-12)
    assert_allclose(G @ np.eye(150), expected, atol=1e-12)
    assert_allclose(G.rows(np.array([3, 100])), expected[[3, 100]], atol=1e-12)


def test_an_array_with_labels_keeps_its_mask():
    holed = with_call(np.nan)
    masked = np.ma.masked_array(M.to_numpy(), holed.isna())
    pd.testing.assert_frame_equal(A_mat(masked, labels=M.index).to_frame(), A_mat(holed).to_frame())
