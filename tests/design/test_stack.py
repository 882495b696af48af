import numpy as np
import pandas as pd
import pytest

from sommerpy.design.stack import stackTraits


@pytest.fixture
def wide():
    env = pd.Categorical(list("bab"), ["b", "a"], ordered=True)
    columns = {"env": env, "z": [1.0, np.nan, 3.0], "a": pd.array([4, 5, None], dtype="Int64"), "note": list("pqr")}
    return pd.DataFrame(columns, index=[30, 10, 20])


def test_traits_are_stacked_in_the_given_order(wide):
    before = wide.copy()
    long = stackTraits(wide, ["z", "a"])
    assert list(long.columns) == ["env", "note", "record", "trait", "value"]
    assert list(long["trait"].cat.categories) == ["z", "a"]
    assert long["trait"].tolist() == list("zzzaaa")
    assert long["record"].tolist() == [30, 10, 20] * 2
    assert long["env"].dtype == wide["env"].dtype
    np.testing.assert_array_equal(long["value"], [1, np.nan, 3, 4, 5, np.nan])
    pd.testing.assert_frame_equal(wide, before)


@pytest.mark.parametrize("index", [[1, 1, 2], [7, "7", 8], [1, None, 2], pd.MultiIndex.from_product([[0], range(3)])])
def test_records_are_numbered_when_the_index_cannot_name_them(wide, index):
    long = stackTraits(wide.set_axis(index), ["z", "a"], keep="note", record="row")
    assert list(long.columns) == ["note", "row", "trait", "value"]
    assert long["row"].tolist() == ["r1", "r2", "r3"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"traits": ["z", "notes"]}, "Did you mean 'note'"),
        ({"traits": ["z", "note"]}, "'note' must hold numbers"),
        ({"traits": ["z", "z"]}, "each once"),
        ({"traits": []}, "at least one"),
        ({"traits": ["z"], "keep": ["envv"]}, "Did you mean 'env'"),
        ({"traits": ["z"], "trait": "env"}, "two columns named 'env'"),
        ({"traits": ["z"], "value": "record"}, "two columns named 'record'"),
    ],
)
def test_errors(wide, arguments, message):
    with pytest.raises(ValueError, match=message):
        stackTraits(wide, **arguments)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (pd.Categorical(["hard", None, "easy"], ["easy", "hard"], ordered=True), [1, np.nan, 0]),
        (pd.Categorical([1, None, 5], [5, 1], ordered=True), [1, np.nan, 0]),
        (pd.Categorical([5, None, 1], ordered=True), [5, np.nan, 1]),
        (pd.Categorical([5, None, 1]), [5, np.nan, 1]),
    ],
)
def test_a_score_keeps_the_order_of_its_classes(wide, classes, expected):
    np.testing.assert_array_equal(stackTraits(wide.assign(ease=classes), ["ease"])["value"], expected)


def test_classes_without_an_order_are_refused(wide):
    with pytest.raises(ValueError, match="'note' must hold numbers.*'p'"):
        stackTraits(wide.astype({"note": "category"}), ["note"])
