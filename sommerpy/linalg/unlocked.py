"""The inverse of a block, without Python's lock.

SciPy's wrappers of LAPACK hold the lock, so threads that each have a block would take turns. A call through ctypes does
not. Products need no such care if they are NumPy's.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import cython_lapack

from sommerpy.base.arrays import Array
from sommerpy.linalg.cholesky import mirrored

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _routine(name: str) -> Callable[..., None]:
    capsule = cython_lapack.__pyx_capi__[name]
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)
    return prototype(_capsule_pointer(capsule, _capsule_name(capsule)))


def _in_place(name: str, columns: Array) -> int:
    """LAPACK's status. On a little-endian machine these integers read the same in 32 and in 64 bits."""
    order = ctypes.byref(ctypes.c_int64(len(columns)))
    status = ctypes.c_int64(0)
    _routine(name)(b"L", order, columns.ctypes.data, order, ctypes.byref(status))
    return status.value


def inverse_and_log_det(C: Array) -> tuple[Array, float]:
    """Of a positive definite matrix, whose memory the inverse may take.

    >>> inverse_and_log_det(np.array([[2.0, 1.0], [1.0, 1.0]]))[0].round(12)
    array([[ 1., -1.],
           [-1.,  2.]])
    """
    columns = np.require(C.T, float, ["F", "W", "A"])
    failed = _in_place("dpotrf", columns)
    log_det = np.nan if failed else 2 * float(np.log(columns.diagonal()).sum())
    if not np.isfinite(log_det):
        raise np.linalg.LinAlgError("The matrix is not positive definite.")
    _in_place("dpotri", columns)
    return mirrored(columns), log_det
