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


def test_the_inbred_tables_describe_the_same_lines_and_markers():
    plots, markers, positions = (datasets.load(f"inbred_{name}") for name in ("plots", "markers", "map"))
    assert set(markers.index) - set(plots["line"]) == {f"D{k:02d}" for k in range(1, 49)}
    assert set(plots["line"]) < set(markers.index)
    assert (plots.groupby(["trial", "line"]).size() == 2).all()
    assert markers.isin([0, 2]).all(axis=None)
    assert positions.index.tolist() == markers.columns.tolist()


def test_the_inbred_map_gives_the_recombination_within_families():
    families = datasets.load("inbred_markers").drop(index=[f"P{k:02d}" for k in range(1, 13)]).to_numpy()
    first, second = families[::2], families[1::2]  # pairs of full sibs
    positions = datasets.load("inbred_map")
    linked = np.diff(positions["chromosome"]) == 0
    distance = np.diff(positions["position"])[linked].mean()
    # Where both markers segregate and the sibs differ at one, a crossover in either makes them agree at the other.
    segregates = np.repeat(np.ptp(families.reshape(-1, 6, len(positions)), axis=1) > 0, 3, axis=0)
    differ = first != second
    informative = segregates[:, :-1] & segregates[:, 1:] & differ[:, :-1] & linked
    r = (1 - np.exp(-distance / 50)) / 2
    # About 1,500 informative intervals give a standard error of 0.008.
    assert 1 - differ[:, 1:][informative].mean() == pytest.approx(2 * r * (1 - r), abs=0.025)


def test_a_misspelt_name_is_corrected():
    with pytest.raises(ValueError, match="Did you mean 'wheat'"):
        datasets.load("weat")


def test_the_folder_is_found_inside_an_installed_package(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "oats.csv").write_text("yield\n1\n")
    monkeypatch.setattr(datasets, "__file__", str(tmp_path / "datasets.py"))
    assert datasets.load("oats").shape == (1, 1)


@pytest.mark.parametrize(("script", "prefix"), [("simulate.py", "simulated"), ("simulate_inbreds.py", "inbred")])
def test_the_scripts_reproduce_the_simulated_tables(tmp_path, script, prefix):
    folder = Path(__file__).parents[1] / "data"
    shutil.copytree(folder, tmp_path, ignore=shutil.ignore_patterns("*.csv"), dirs_exist_ok=True)
    subprocess.run([sys.executable, tmp_path / script], check=True)
    written = {file.name: file.read_text() for file in tmp_path.glob("*.csv")}
    assert written == {file.name: file.read_text() for file in folder.glob(f"{prefix}_*.csv")}
