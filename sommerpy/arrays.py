"""Names for the array types that the layers hand to each other."""

from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

Array: TypeAlias = np.ndarray[Any, Any]
Sparse: TypeAlias = sparse.csr_array
Matrix: TypeAlias = Any  # an Array or a Sparse: both multiply with @


def dense(matrix: Matrix) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)
