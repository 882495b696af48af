"""SciPy's SuperLU, for sparse systems that are solved on the side. It compiles nothing."""

from __future__ import annotations

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from sommerpy.base.arrays import Matrix


def superlu(matrix: Matrix) -> SuperLU:
    """LU with the pivots on the diagonal, which suits a definite or a triangular matrix. LinAlgError if singular."""
    try:
        return splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    except RuntimeError as error:
        raise np.linalg.LinAlgError("The matrix is singular.") from error
