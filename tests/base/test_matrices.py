import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from sommerpy.base.arrays import dense
from sommerpy.base.matrices import read_square, sparse_square, square

LEVELS = pd.Index([7, 8, 9])
M = np.array([[2.0, 1, 0], [1, 3, 1], [0, 1, 4]])
FRAME = pd.DataFrame(M, ["7", "8", "9"], [7.0, 8.0, 9.0])

READERS = {
    "with its own levels": lambda value: read_square(value, None, "M")[0],
    "dense over levels": lambda value: square("M", value, LEVELS),
    "sparse over levels": lambda value: sparse_square("M", value, LEVELS),
}
FORMS = {
    "columns in another order": FRAME.iloc[:, [2, 0, 1]],
    "nullable": FRAME.astype("Int64"),
    "sparse around zero": FRAME.astype(pd.SparseDtype(float, 0.0)),
    "sparse around one": FRAME.astype(pd.SparseDtype(float, 1.0)),
    "sparse with NaN for all its zeros": FRAME.replace(0.0, np.nan).astype(pd.SparseDtype(float)),
    "from SciPy": pd.DataFrame.sparse.from_spmatrix(sparse.csr_array(M), LEVELS, LEVELS),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_frame_gives_the_matrix(reader, form):
    assert_array_equal(dense(READERS[reader](FORMS[form])), M)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("dtype", [float, "Float64", pd.SparseDtype(float)])
def test_a_gap_is_never_read_as_zero(reader, dtype):
    gapped = FRAME.copy()
    gapped.iloc[0, 1] = gapped.iloc[1, 0] = np.nan
    with pytest.raises(ValueError, match="missing"):
        READERS[reader](gapped.astype(dtype))
