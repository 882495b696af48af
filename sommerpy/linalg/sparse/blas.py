"""SciPy's BLAS and LAPACK, for compiled kernels that work on blocks inside one flat array.

A block is the address of its first entry and the stride between its columns. The routines are registered with LLVM
and called by name, because a function pointer in compiled code would switch off numba's cache. Tiny or narrow blocks
are done by plain loops, which take less time than the call.
"""

import math
from typing import Any, TypeAlias

import scipy
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import get_cython_function_address, intrinsic

from sommerpy.linalg.compiled import compiled

Address: TypeAlias = Any

# Kernels allocate nothing, so they need no reference counts, which would cost more than a small panel's arithmetic.
kernel = compiled(nogil=True, error_model="numpy", _nrt=False)
# What only kernels call is cached inside them, and needs no entry from Python.
# Its sums may be taken in any order, as those of BLAS are.
step = njit(
    error_model="numpy", fastmath={"contract", "reassoc"}, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True
)

PLAIN, TRANSPOSED, LOWER, RIGHT = b"NTLR"
TINY = 128  # multiplications
NARROW = 16  # columns


@intrinsic
def at(typing: object, array: types.Array | types.CPointer, offset: types.Integer) -> Any:
    """The address of `array[offset]`. It is indexed like an array, without the test for a negative index."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: object, values: list[ir.Value]) -> ir.Value:
        is_address = isinstance(array, types.CPointer)
        data = values[0] if is_address else context.make_array(array)(context, builder, values[0]).data
        return builder.gep(data, [values[1]])

    return types.CPointer(array.dtype)(array, types.intp), generate


def require_32_bit_integers() -> None:
    """The routines are passed 32-bit integers. A BLAS that reads 64 would write outside the blocks."""
    if scipy.show_config("dicts")["Build Dependencies"]["blas"].get("cython blas ilp64"):
        raise ValueError(
            "The sparse solver needs a SciPy whose BLAS takes 32-bit integers, but this one was built for 64 (ILP64). "
            "Install SciPy from PyPI or conda-forge, as with: pip install --force-reinstall --only-binary scipy scipy"
        )


def _fortran(library: str, name: str, kinds: str) -> Any:
    """A routine that takes a tuple of characters, integers, doubles and addresses, as `kinds` spells them."""
    symbol = f"sommerpy_{name}"
    binding.add_symbol(symbol, get_cython_function_address(f"scipy.linalg.cython_{library}", name))
    scalars = {"c": types.uint8, "i": types.int32, "d": types.float64}

    @intrinsic
    def routine(typing: object, arguments: types.BaseTuple) -> Any:
        def generate(
            context: BaseContext, builder: ir.IRBuilder, signature: object, values: list[ir.Value]
        ) -> ir.Value:
            unpacked = cgutils.unpack_tuple(builder, values[0])
            references = []
            for kind, given, value in zip(kinds, arguments, unpacked, strict=True):
                if kind in scalars:  # Fortran takes even these by reference
                    scalar = context.cast(builder, value, given, scalars[kind])
                    value = cgutils.alloca_once_value(builder, scalar)
                references.append(value)
            prototype = ir.FunctionType(ir.VoidType(), [reference.type for reference in references])
            builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), references)
            return builder.load(references[-1])  # LAPACK's status

        return scalars[kinds[-1]](arguments), generate

    return routine


_dgemm = _fortran("blas", "dgemm", "cciiidaiaidai")
_dsyrk = _fortran("blas", "dsyrk", "cciidaidai")
_dtrsm = _fortran("blas", "dtrsm", "cccciidaiai")
_dpotrf = _fortran("lapack", "dpotrf", "ciaii")


def _typed(signature: str) -> Any:
    """As `step`, compiled once: left to itself, numba compiles again for each constant argument."""
    signature = signature.replace("block", "CPointer(f8), i8")
    return compiled(signature, error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_typed("void(i8, i8, i8, i8, block, i8, block, f8, block)")
def subtract_product(
    m: int, n: int, k: int, form_a: int, A: Address, lda: int, form_b: int, B: Address, ldb: int,
    keep: float, C: Address, ldc: int,
) -> None:  # fmt: skip
    """C ← keep·C − AB, where C is m × n, `keep` is 0 or 1, and A and B are each plain or transposed."""
    if m * n * k > TINY:
        _dgemm((form_a, form_b, m, n, k, -1.0, A, lda, B, ldb, keep, C, ldc))
        return
    # The strides from one row to the next, and from one column to the next.
    a_down, a_across = (1, lda) if form_a == PLAIN else (lda, 1)
    b_down, b_across = (1, ldb) if form_b == PLAIN else (ldb, 1)
    for j in range(n):
        for i in range(m):
            total = C[i + j * ldc] if keep else 0.0
            for t in range(k):
                total -= A[i * a_down + t * a_across] * B[t * b_down + j * b_across]
            C[i + j * ldc] = total


@_typed("void(i8, i8, i8, block, f8, block)")
def subtract_square(m: int, n: int, k: int, A: Address, lda: int, keep: float, C: Address, ldc: int) -> None:
    """C ← keep·C − A A[:n]', where A is m × k. What lies above C's diagonal is left undefined."""
    done = n if n >= 32 else 0  # a narrow triangle does not repay a call of its own
    if done:
        _dsyrk((LOWER, PLAIN, n, k, -1.0, A, lda, keep, C, ldc))
    subtract_product(m - done, n, k, PLAIN, at(A, done), lda, TRANSPOSED, A, lda, keep, at(C, done), ldc)


@_typed("void(i8, i8, block, i8, block)")
def divide(m: int, n: int, X: Address, ldx: int, form: int, L: Address, ldl: int) -> None:
    """X ← XL⁻¹ or XL'⁻¹, where X is m × n and L is lower triangular."""
    if n > NARROW:
        _dtrsm((RIGHT, LOWER, form, PLAIN, m, n, 1.0, L, ldl, X, ldx))
        return
    for done in range(n):
        j = n - 1 - done if form == PLAIN else done
        column = at(X, j * ldx)
        for other in range(done):
            t = n - 1 - other if form == PLAIN else other
            multiplier = L[t + j * ldl] if form == PLAIN else L[j + t * ldl]
            solved = at(X, t * ldx)
            for i in range(m):
                column[i] -= multiplier * solved[i]
        reciprocal = 1 / L[j + j * ldl]
        for i in range(m):
            column[i] *= reciprocal


@_typed("b1(i8, block)")
def take_root(n: int, A: Address, lda: int) -> bool:
    """Replace A's lower triangle by its Cholesky factor, and tell whether it has one."""
    if n > NARROW:
        return _dpotrf((LOWER, n, A, lda, 0)) == 0
    for j in range(n):
        column = at(A, j * lda)
        for t in range(j):
            for i in range(j, n):
                column[i] -= A[i + t * lda] * A[j + t * lda]
        if not column[j] > 0:
            return False
        column[j] = math.sqrt(column[j])
        for i in range(j + 1, n):
            column[i] /= column[j]
    return True
