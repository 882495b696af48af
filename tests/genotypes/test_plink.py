"""PLINK files as people have them: nameless markers, ids within families, and sex chromosomes."""

import pickle

import numpy as np
import pandas as pd
import pytest
from marker_tables import M, plink_file, several_slabs  # noqa: F401
from numpy.testing import assert_allclose

import sommerpy as sp

PLACES = {"chromosome": np.repeat(["1", "2"], 150), "bp_position": np.tile(np.arange(1, 151), 2)}
BUILDERS = [sp.A_mat, sp.grm_matrix, sp.D_mat, sp.E_mat]


@pytest.mark.parametrize("build", BUILDERS)
def test_nameless_markers_and_ids_within_families(build, tmp_path):
    families = {"fid": np.repeat(["a", "b", "c"], 50), "iid": np.tile(np.arange(50).astype(str), 3)}
    file = plink_file(tmp_path, M, sid=["."] * 300, **families)
    found = build(file)
    assert_allclose(found.to_frame(), build(M).to_frame(), atol=1e-12)
    assert found.labels[51] == "b_1" and "fid_iid" in found.description
    relabelled = build(file, labels=M.index)
    assert relabelled.labels.equals(M.index) and "fid_iid" not in relabelled.description


def test_nameless_markers_are_matched_by_their_place(tmp_path):
    G = sp.A_mat(plink_file(tmp_path, M[:100], sid=["."] * 300, **PLACES))
    backwards = {name: values[::-1] for name, values in PLACES.items()}
    backwards["chromosome"] = ["chr" + name for name in backwards["chromosome"]]
    new = plink_file(tmp_path, M[100:].iloc[:, ::-1], sid=["."] * 300, **backwards)
    assert_allclose(G.centre(new), sp.A_mat(M[:100]).centre(M[100:]))


def test_markers_at_one_place_are_told_apart_by_their_alleles(tmp_path):
    table = pd.DataFrame([[0, 1, 2], [2, 0, 1]], ["a", "b"])
    file = plink_file(tmp_path, table, sid=[".", ".", "."], bp_position=[5, 5, 6], allele_1=["T", "C", "T"])
    assert sp.A_mat(file).marker_names.tolist() == ["0:5:G:T", "0:5:C:G", "0:6"]


def test_markers_with_no_name_and_no_place_are_not_matched_by_position(tmp_path):
    file = plink_file(tmp_path, M, sid=["."] * 300)
    with pytest.raises(ValueError, match="names repeat"):
        sp.A_mat(file).centre(file)


@pytest.mark.parametrize("build", BUILDERS)
def test_only_autosomes_enter_a_relationship(build, tmp_path):
    chromosomes = np.tile(["1", "X", "23", "chrY", "MT", "scaffold_7"], 50)
    found = build(plink_file(tmp_path, M, chromosome=chromosomes))
    autosomal = M.loc[:, np.isin(chromosomes, ["1", "23", "scaffold_7"])]
    assert_allclose(pickle.loads(pickle.dumps(found)).to_frame(), build(autosomal).to_frame(), atol=1e-12)
    assert "autosomes only (150 markers on 'X', 'chrY', 'MT' left out)" in found.description


@pytest.mark.parametrize("chromosomes", [["X"], ["chrIX", "chrX"]])
def test_a_file_of_one_sex_chromosome_or_in_roman_numerals_is_kept_whole(chromosomes, tmp_path):
    file = plink_file(tmp_path, M, chromosome=np.resize(chromosomes, 300))
    assert_allclose(sp.A_mat(file).to_frame(), sp.A_mat(M).to_frame())


def test_sex_chromosomes_can_be_kept_and_tested(tmp_path):
    file = plink_file(tmp_path, M, chromosome=np.repeat(["1", "X"], 150))
    whole = type(file)(file.location, properties={"chromosome": None})
    assert_allclose(sp.A_mat(whole).to_frame(), sp.A_mat(M).to_frame())

    G = sp.A_mat(file)
    records = pd.DataFrame({"id": M.index, "y": np.sin(np.arange(150))})
    fit = sp.mmes("y ~ 1", "~ vsm(ism(id), Gu=G)", data=records, covPar=[1, 1], context={"G": G})
    assert_allclose(sp.marker_effects(fit).score(file), fit.blups[0], atol=1e-10)
    assert_allclose(sp.gwas(fit, file).table, sp.gwas(fit, M).table)
    assert sp.gwas(fit).table.loc[M.columns[150:], "p"].isna().all()


def test_a_file_is_never_ambiguous_and_never_polyploid(tmp_path):
    rare = M.clip(upper=1)
    file = plink_file(tmp_path, rare)
    assert_allclose(sp.A_mat(file).to_frame(), sp.A_mat(rare, coding="dosage").to_frame())
    with pytest.raises(ValueError, match="of ploidy 2"):
        sp.A_mat(file, ploidy=4)
