import numpy as np
import pandas as pd
import pytest

from sommerpy.base.labels import keys, locate, require_levels
from sommerpy.relationship.markers import A_mat

SPELLINGS = [
    ([7, 8], "int32"),
    ([7, 8], "uint64"),
    ([7, 8], "float64"),
    ([7, 8], "Int64"),
    ([7, 8], "Float64"),
    ([7, 8], "int64[pyarrow]"),
    ([7.0, 8.0], "category"),
    (["7", "8"], None),
    (["7", "8"], "string[pyarrow]"),
    (["7", "8"], pd.CategoricalDtype(["8", "9", "7"])),
    ([7.0, "8"], object),
]


@pytest.mark.parametrize("values, dtype", SPELLINGS)
@pytest.mark.parametrize("labels", [[8, 1, 7], ["8", "x", "7"], [8.0, 0.5, 7.0], [8, "x", 7.0]])
def test_ids_match_by_value(values, dtype, labels):
    if "pyarrow" in str(dtype):
        pytest.importorskip("pyarrow")
    column = pd.Series(values, dtype=dtype)
    assert keys(column).tolist() == ["7", "8"]
    assert locate(column, labels).tolist() == [2, 0]
    assert locate(column.reindex([0, 5]), labels).tolist() == [2, -1]


def test_text_is_never_altered():
    assert locate(["07", "7 ", "7.0", "A", "nan"], [7, "a", None]).tolist() == [-1] * 5


def test_long_integers_stay_exact():
    ids = [2**62 + 1, 2**62 + 2, 2**64 + 1]
    assert keys(ids).tolist() == [str(i) for i in ids]
    assert locate(pd.array([ids[1], None], dtype="Int64"), ids[:2]).tolist() == [1, -1]
    assert locate([ids[1], 0.5], ids[:2]).tolist() == [1, -1]


@pytest.mark.parametrize("ids", [[1e17], np.float32([123456789]), pd.Series(["a", 1e17]), pd.Categorical([1e17])])
def test_floats_too_long_to_be_exact_are_refused(ids):
    with pytest.raises(ValueError, match="as text"):
        keys(ids)


@pytest.mark.parametrize("near, label", [("l7", "L7"), ("L7 ", "L7"), ("L007", "L7"), ("07", "7"), ("7.0", "7")])
def test_a_failed_match_shows_the_near_miss(near, label):
    with pytest.raises(ValueError, match=f"term: 2 levels are not in Gu.*'other'.*'{near}' and '{label}'"):
        require_levels([near, "other", near, label], [label, "L70"], "term", "Gu")


def test_a_transposed_marker_table_is_recognised():
    G = A_mat(pd.DataFrame([[0, 2], [2, 1]], index=["m1", "m2"], columns=["a", "b"]))
    with pytest.raises(ValueError, match="transposed"):
        require_levels(["a", "b"], G, "term", "Gu")


@pytest.mark.parametrize("second_marker", [[2, 1, 0], [0, 0, 0]], ids=["all kept", "one dropped"])
def test_column_numbers_are_not_taken_for_marker_names(second_marker):
    calls = np.transpose([[0, 2, 1], second_marker, [1, 0, 2], [2, 2, 0]])
    G = A_mat(pd.DataFrame(calls, index=["a", "b", "c"]))
    with pytest.raises(ValueError, match="It has 'a', 'b', 'c'. Check the spelling"):
        require_levels([2, 3], G, "term", "Gu")
