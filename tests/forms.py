"""Small problems, put through the code that large ones take."""

from sommerpy.design import variates
from sommerpy.engines import henderson, schur
from sommerpy.engines.equations import congruence, latent
from sommerpy.linalg.sparse import congruence as compiled
from sommerpy.linalg.sparse import factor

SETTINGS = {
    "direct": {"formulation": "direct"},
    "spectral": {"formulation": "spectral"},
    "schur": {"solve": {"blockSchur": "force"}},
    "cholmod": {"solve": {"method": "cholmod"}},
    "dense": {"solve": {"method": "ldlt"}},
    "sparse": {"solve": {"method": "ldlt"}},
}
GENERAL_ROUTES = ["direct", "dense", "sparse", "large dense", "large sparse"]


def settings(route):
    """The controls that the last word of a route's name asks for."""
    return SETTINGS[route.split()[-1]]


def as_if_large(patch):
    """Sparse variates, compiled products shared between threads, and no root in the design."""
    patch.setattr(variates, "SMALL", 0)
    patch.setattr(variates, "FEW_PARAMETERS", 1)
    patch.setattr(congruence, "WORTH_COMPILING", 0)
    patch.setattr(congruence, "MOSTLY_ZERO", 1.0)
    patch.setattr(compiled, "WORTH_THREADS", 0)
    patch.setattr(compiled, "allowed_threads", lambda: 3)
    patch.setattr(henderson, "SMALL_WIDTH", 0)
    patch.setattr(latent, "FEW_RECORDS", 0)
    patch.setattr(factor, "WIDEST_BLOCK", 4)


def as_if_sparse(patch):
    patch.setattr(henderson, "SMALL_ORDER", 0)
    patch.setattr(henderson, "DENSE_SHARE", 1.0)
    patch.setattr(schur, "SMALL_BORDER", 0)
    patch.setattr(schur, "DENSE_SHARE", 1e9)


def apply(patch, route):
    """The forms that a route's name asks for."""
    if "large" in route:
        as_if_large(patch)
    if "sparse" in route:
        as_if_sparse(patch)
