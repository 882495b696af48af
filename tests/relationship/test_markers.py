import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sommerpy import datasets
from sommerpy.genotypes import storage
from sommerpy.relationship.markers import A_mat, D_mat, E_mat

X = pd.DataFrame([[-1, 0, 1, 1], [0, 0, -1, 1], [1, -1, 0, 0]], index=list("abc"))
M = datasets.load("simulated_markers")


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    monkeypatch.setattr(storage, "SLAB_CELLS", 10_000)


def with_call(value):
    markers = M.astype(object if isinstance(value, str) else float)
    markers.iloc[3, 5] = value
    return markers


def test_worked_values():
    assert_allclose(A_mat(X).to_frame().loc["a"], [1.290323, -0.451613, -0.838710], atol=1e-6)
    assert_allclose(D_mat(X).to_frame().loc["a"], [0.573705, 0.143426, -0.717131], atol=1e-6)
    assert_allclose(D_mat(X, nishio=False).to_frame().loc["a"], [0.934853, 0.407166, -0.472313], atol=1e-6)


@pytest.mark.parametrize("kind", ["A#A", "A#D", "D#D"])
def test_epistasis_is_an_elementwise_product(kind):
    parts = {"A": A_mat(M, min_MAF=0.02).to_frame(), "D": D_mat(M, min_MAF=0.02).to_frame()}
    assert_allclose(E_mat(M, type=kind).to_frame(), parts[kind[0]] * parts[kind[2]], atol=1e-12)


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


@pytest.mark.parametrize("dtype", [float, "Int8"])
def test_missing_calls_are_imputed_and_useless_markers_dropped(dtype):
    holed = with_call(np.nan)
    G = A_mat(holed.copy().assign(empty=np.nan, fixed=2, hybrid=1).astype(dtype))
    assert_allclose(G.to_frame(), A_mat(holed.fillna(holed.mean())).to_frame(), atol=1e-12)
    assert {"empty", "fixed", "hybrid"} <= set(G.dropped)
    assert f"{len(G.dropped)} empty" in G.description and "1 missing calls" in G.description


def test_a_frequency_of_exactly_min_maf_is_dropped():
    markers = pd.DataFrame({"rare": [1] + [0] * 9, "mirror": [1] + [2] * 9, "kept": [0, 2] * 5})
    assert A_mat(markers, min_MAF=0.05).frequencies.to_dict() == {"kept": 0.5}


def test_later_edits_do_not_reach_the_relationship():
    calls = M.to_numpy("int8", copy=True)
    G = A_mat(pd.DataFrame(calls, copy=False))
    calls[:] = 0
    assert_allclose(G.to_frame(), A_mat(M).to_frame())


@pytest.mark.parametrize(
    "markers, message",
    [
        (with_call(-9), "m006.*-9"),
        (with_call(-127), "m006.*-127"),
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


def test_new_candidates_are_matched_by_name_and_centred_by_the_training_set():
    G, new = A_mat(M[:100]), M[100:].astype(float)
    new.iloc[0, 0] = np.nan
    expected = (new - M[:100].mean()).fillna(0)[G.marker_names]
    for table in (new, new.iloc[:, ::-1].assign(other="x"), new - 1):
        pd.testing.assert_frame_equal(G.centre(table), expected)
    Z = G.centre(M[:100])
    assert_allclose(Z @ Z.T / G.scale, G.to_frame(), atol=1e-12)


def test_one_line_or_one_family_is_not_taken_for_swapped_alleles():
    G = A_mat(M[:100])
    for first in range(100, 150, 5):
        for new in (M[first : first + 1], M[first : first + 5], 2 * (M[first : first + 1] // 2)):
            assert len(G.centre(new)) == len(new)


def test_mismatched_candidates_are_refused():
    G, new = A_mat(M[::2]), M[1::2]
    rare = G.frequencies.idxmin()
    for table, message in [
        (new.drop(columns="m002"), "1 of the training markers are missing.*m002"),
        (new.T, "transposed"),
        (2 - new, "another allele"),
        (new.assign(**{rare: 2 - new[rare]}), f"1 markers.*{rare}"),
    ]:
        with pytest.raises(ValueError, match=message):
            G.centre(table)


def test_plink_files_carry_their_alleles(tmp_path):
    bed = pytest.importorskip("bed_reader")

    def written(name, alleles):
        properties = {"iid": list(M.index), "sid": list(M.columns), "allele_1": alleles}
        bed.to_bed(tmp_path / name, with_call(np.nan).to_numpy(copy=True), properties=properties)
        return bed.open_bed(tmp_path / name)

    G = A_mat(written("training.bed", ["A"] * 300))
    assert_allclose(G.to_frame(), A_mat(with_call(np.nan)).to_frame())
    assert len(G.centre(written("same.bed", ["A"] * 300))) == len(M)
    with pytest.raises(ValueError, match="1 markers.*m001"):
        G.centre(written("new.bed", ["G"] + ["A"] * 299))
