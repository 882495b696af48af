"""The distributions of records given η. A family is a log-density, a sampler and a check of its response."""

from sommerpy.glmm.families.catalogue import design_arguments, familym, has_alpha, read_family
from sommerpy.glmm.families.censored import Censored
from sommerpy.glmm.families.counts import ALPHA_RANGE
from sommerpy.glmm.families.observations import Observations
from sommerpy.glmm.families.ordinal import Ordinal
from sommerpy.glmm.families.quadrature import Tilted

__all__ = [
    "ALPHA_RANGE",
    "Censored",
    "Observations",
    "Ordinal",
    "Tilted",
    "design_arguments",
    "familym",
    "has_alpha",
    "read_family",
]
