"""What a family needs of a design: scores as the response, and columns beside it."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sommerpy as sp
from sommerpy.base.messages import ModelWarning
from sommerpy.design.build import build_design

CLASSES = ["none", "mild", "bad", "dead"]
CODES = [2, 0, 3, 3, 0, 2]
TEXT = [CLASSES[code] for code in CODES]
X = [1.0, 2.0, 4.0, 3.0, 6.0, 5.0]


def build(data, formula="y ~ x", **arguments):
    return build_design(formula, data, context={}, **arguments)


def frame(y):
    return pd.DataFrame({"y": y, "x": X})


def arrow():
    return pa.table({"y": pa.DictionaryArray.from_arrays(CODES, CLASSES, ordered=True), "x": X})


@pytest.mark.parametrize(
    "data",
    [
        frame(pd.Categorical(TEXT, CLASSES, ordered=True)),
        pl.DataFrame({"y": pl.Series(TEXT, dtype=pl.Enum(CLASSES)), "x": X}),
        arrow(),
        arrow().to_pandas(types_mapper=pd.ArrowDtype),
    ],
)
def test_an_ordered_categorical_gives_its_codes_and_all_its_classes(data):
    design = build(data, scores=True)
    for response in (design.response, design.rebuild(design.data).response):
        assert response.classes.tolist() == CLASSES
        assert response.values.tolist() == CODES
    with pytest.raises(ValueError, match=r"ordered categorical.*family=sp.Ordinal\(\)"):
        build(data)


def test_a_missing_score_drops_its_row():
    design = build(frame(pd.Categorical([None, *TEXT[1:]], CLASSES, ordered=True)), scores=True)
    assert design.response.values.tolist() == CODES[1:]


@pytest.mark.parametrize("kind", ["int64", "Int64", "float64", "category"])
def test_whole_numbers_stay_as_they_are(kind):
    response = build(frame(pd.Series([1, 3, 5, 9, 1, 3], dtype=kind)), scores=True).response
    assert response.classes is None
    assert response.values.tolist() == [1, 3, 5, 9, 1, 3]


@pytest.mark.parametrize("y", [TEXT, pd.Categorical(TEXT), list("123123")])
def test_text_is_shown_how_to_get_an_order(y):
    with pytest.raises(ValueError, match=r"no order.*pd.Categorical\(data\['y'\], \[...\], ordered=True\)"):
        build(frame(y), scores=True)


def test_a_single_class_is_named():
    with pytest.raises(ValueError, match="is 'bad' in every record"):
        build(frame(pd.Categorical(["bad"] * 6, CLASSES, ordered=True)), scores=True)


def test_columns_beside_the_response_are_kept_and_are_no_predictors(tmp_path):
    data = frame(CODES).assign(alive=pd.array([True, None, False, False, True, False]))
    design = build(data, "y ~ .", beside=["alive"])
    sp.MixedModel(design).fit().save(tmp_path / "fit")
    for found in (design, design.rebuild(design.data), sp.load(tmp_path / "fit").design):
        assert found.fixed.names == ("Intercept", "x")
        assert found.used.all()
        assert found.data["alive"].equals(data["alive"])
    with pytest.raises(ValueError, match="family: the data have no column 'alve'.*'alive'"):
        build(data, beside=["alve"])


@pytest.mark.parametrize("limit", [0, -1, 999])
@pytest.mark.parametrize("kind", [bool, int, "boolean"])
def test_a_pile_at_a_censoring_limit_is_no_slip_but_a_code_beside_it_is(limit, kind):
    y = np.r_[np.random.default_rng(0).normal(50, 5, 100), np.full(10, limit)]
    data = pd.DataFrame({"y": y, "censored": y == limit}).astype({"censored": kind})
    with pytest.warns(ModelWarning, match="code for a missing value"):
        build(data, "y ~ 1")
    assert not build(data, "y ~ 1", beside=["censored"]).notes
    data.loc[0, "y"] = -99
    with pytest.warns(ModelWarning, match="is -99 in 1 record"):
        build(data, "y ~ 1", beside=["censored"])


@pytest.mark.parametrize("scale", [[1, 3, 5, 7, 9], [-1, 1], [0, 1, 9], [0, *range(50, 101, 5)], range(-9, 10, 3)])
def test_scores_are_no_slips(scale):
    assert not build(pd.DataFrame({"y": np.tile(scale, 30)}), "y ~ 1", scores=True).notes
