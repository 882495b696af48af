import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sommerpy import datasets
from sommerpy.relationship.markers import A_mat
from sommerpy.relationship.pedigree import pedigree


def test_oats_has_the_published_variety_means():
    means = datasets.load("oats").groupby("variety")["yield"].mean()
    assert means.to_dict() == pytest.approx({"Golden Rain": 104.5, "Marvellous": 109.79, "Victory": 97.625}, abs=0.01)


def test_wheat_plots_lie_on_a_grid():
    wheat = datasets.load("wheat")
    assert wheat.groupby("variety").size().tolist() == [4] * 56
    assert not wheat.duplicated(["row", "column"]).any()
    assert wheat["row"].dtype.kind == wheat["column"].dtype.kind == "i"
    np.testing.assert_allclose(wheat[["row", "column"]] * [4.3, 1.2], wheat[["latitude", "longitude"]])


def test_the_simulated_tables_describe_the_same_lines():
    met, family, markers = (datasets.load(f"simulated_{name}") for name in ("met", "pedigree", "markers"))
    assert set(met["id"]) < set(markers.index) < set(family["id"])
    assert len(set(markers.index) - set(met["id"])) == 20
    assert (met.groupby(["env", "id"]).size() == 2).all()
    A, G = pedigree(family).to_frame().loc[markers.index, markers.index], A_mat(markers).to_frame()
    pairs = np.triu_indices(len(G), 1)
    assert np.corrcoef(A.to_numpy()[pairs], G.to_numpy()[pairs])[0, 1] > 0.6


def test_a_misspelt_name_is_corrected():
    with pytest.raises(ValueError, match="Did you mean 'wheat'"):
        datasets.load("weat")


def test_the_folder_is_found_inside_an_installed_package(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "oats.csv").write_text("yield\n1\n")
    monkeypatch.setattr(datasets, "__file__", str(tmp_path / "datasets.py"))
    assert datasets.load("oats").shape == (1, 1)


def test_the_script_reproduces_the_simulated_tables(tmp_path):
    folder = Path(__file__).parents[1] / "data"
    subprocess.run([sys.executable, shutil.copy(folder / "simulate.py", tmp_path)], check=True)
    for name in ("met", "pedigree", "markers"):
        file = f"simulated_{name}.csv"
        assert (tmp_path / file).read_text() == (folder / file).read_text()
