"""polars and Arrow tables give what the pandas frame gives, wherever a frame is taken."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import trials
from pandas.testing import assert_frame_equal, assert_series_equal

import sommerpy as sp

SEASONS = ["spring", "summer", "autumn", "winter"]
DATA = trials.trial().reset_index(drop=True)
DATA["season"] = pd.Categorical.from_codes(DATA["col"] - 1, SEASONS, ordered=True)
MARKERS = pd.DataFrame(np.random.default_rng(3).integers(0, 3, (14, 20)), trials.LINES).add_prefix("m")


def to_polars(frame):
    table = pl.from_pandas(frame)
    return table.cast({"season": pl.Enum(SEASONS)}) if "season" in frame else table


LIBRARIES = {
    "polars": to_polars,
    "lazy polars": lambda frame: to_polars(frame).lazy(),
    "arrow": pa.Table.from_pandas,
    "arrow columns": lambda frame: pa.Table.from_pandas(frame).to_pandas(types_mapper=pd.ArrowDtype),
}
any_frame = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
without_index = pytest.mark.parametrize("convert", [to_polars, pa.Table.from_pandas], ids=["polars", "arrow"])


@any_frame
def test_a_fit_keeps_the_order_of_levels_and_predicts_and_saves(convert, tmp_path):
    data = DATA.assign(y=DATA["y"].mask(DATA.index == 4))
    expected, found = (
        sp.mmes("y ~ season", "id", "vsm(ar1m(season), ism(env:row))", frame, weights="w")
        for frame in (data, convert(data))
    )
    assert_series_equal(found.params, expected.params)
    assert found.params.index[1] == "season[T.summer]"
    assert_series_equal(found.predict(convert(data[:9])), expected.predict(data[:9]))
    found.save(tmp_path / "a.fit")
    assert sp.load(tmp_path / "a.fit").llf == expected.llf


def test_a_polars_categorical_is_sorted_whatever_the_order_of_rows():
    data = to_polars(DATA).sort("env", descending=True).cast({"env": pl.Categorical})
    assert sp.mmes("y ~ env", data=data).params.index[1] == "env[T.b]"


def test_the_callers_frame_keeps_its_arrow_columns():
    data = LIBRARIES["arrow columns"](DATA)
    before = data.dtypes
    sp.mmes("y ~ season", data=data)
    assert_series_equal(data.dtypes, before)


def test_series_and_matrices_from_outside_the_data():
    def llf(frame, M):
        context = {"time": frame["season"], "M": M}
        return sp.mmes("y ~ time", "vsm(ar1m(time), ism(id)) + M", data=DATA, weights=frame["w"], context=context).llf

    assert llf(to_polars(DATA), to_polars(DATA[["x", "east"]])) == llf(DATA, DATA[["x", "east"]])


@any_frame
def test_workflows(convert):
    first = {"fixed": "y ~ id"}
    second = {"fixed": "y ~ env", "random": "id"}
    data = convert(DATA)
    assert list(sp.fit_many("y ~ 1", data=data, by="season")) == SEASONS
    assert sp.two_stage(data, "env", "id", first, second).second.llf == pytest.approx(
        sp.two_stage(DATA, "env", "id", first, second).second.llf
    )
    assert sp.stackTraits(data, ["y", "x"])["value"].tolist() == [*DATA["y"], *DATA["x"]]
    assert_frame_equal(sp.spl2Dmats("col", "row", data)["f(col)"], sp.spl2Dmats("col", "row", DATA)["f(col)"])


@any_frame
def test_a_pedigree(convert):
    parents = pd.DataFrame({"id": [1, 2, 3, 4], "sire": [None, None, 1, 1], "dam": [None, None, 2, 3]}, dtype="Int64")
    assert sp.pedigree(convert(parents)).inbreeding.to_dict() == {1: 0, 2: 0, 3: 0, 4: 0.25}


@without_index
@pytest.mark.parametrize("build", [sp.A_mat, sp.grm_matrix, sp.kernel_matrix])
def test_the_first_column_holds_the_ids_of_markers(convert, build):
    found = build(convert(MARKERS.reset_index(names="line")))
    assert found.labels.tolist() == trials.LINES
    np.testing.assert_allclose(found.to_frame(), build(MARKERS).to_frame())


@without_index
def test_numbered_ids_of_a_known_matrix(convert):
    K = sp.covariance(convert(pd.DataFrame({"id": [7, 9], "9": [0.5, 2.0], "7": [1.0, 0.5]})))
    assert K.to_frame().to_dict() == {7: {7: 1.0, 9: 0.5}, 9: {7: 0.5, 9: 2.0}}


def test_anything_else_is_refused():
    with pytest.raises(ValueError, match="polars, or an Arrow table, not dict"):
        sp.mmes("y ~ 1", data={"y": [1, 2]})
