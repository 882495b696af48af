"""Every covariance family, by the name that users write in `vsm`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from sommerpy.covariance.antedependence import antem
from sommerpy.covariance.compound import csm
from sommerpy.covariance.correlation import corgm
from sommerpy.covariance.diagonal import atm, dsm, ism, varm
from sommerpy.covariance.distance import maternm, metricm
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.factor_analytic import fam, rrm
from sommerpy.covariance.neighbours import car, sar
from sommerpy.covariance.own import ownm
from sommerpy.covariance.serial import ar1m, ar2m, ar3m, bandm, mam, toeplitzm
from sommerpy.covariance.unstructured import usm


class Constructor(NamedTuple):
    """How to build a factor, and all that the design needs to know of its family.

    Attributes
    ----------
    argument
        What `build` takes first:

        - "levels": those of the user's column;
        - "chosen": those that `levs` names, outside which the term has no effect;
        - "neighbours": the rows of `W`, with or without records;
        - "serial": the levels in order, with their gaps kept;
        - "coordinates": the distinct rows, in order of first appearance;
        - "covariate": the distinct values of one column, in increasing order.
    is_identity
        It has no shape, so it can give a term's main levels, or a slope.
    is_singular
        It cannot be a residual's.
    is_diagonal
        Its levels are independent.
    has_level_parameters
        Each level has parameters of its own.
    """

    build: Callable[..., Factor]
    argument: Literal["levels", "chosen", "neighbours", "serial", "coordinates", "covariate"]
    is_identity: bool = False
    is_singular: bool = False
    is_diagonal: bool = False
    has_level_parameters: bool = False

    @property
    def is_spatial(self) -> bool:
        """Whether its variables are axes, along which the records lie."""
        return self.argument in ("serial", "coordinates")

    @property
    def is_unstructured(self) -> bool:
        return self.build is usm

    @property
    def needs_only_levels(self) -> bool:
        return self.argument in ("levels", "serial")


CONSTRUCTORS: dict[str, Constructor] = {
    "ism": Constructor(ism, "levels", is_identity=True, is_diagonal=True),
    "dsm": Constructor(dsm, "levels", is_diagonal=True, has_level_parameters=True),
    "atm": Constructor(atm, "chosen", is_diagonal=True),
    "varm": Constructor(varm, "covariate", is_diagonal=True),
    "usm": Constructor(usm, "levels", has_level_parameters=True),
    "csm": Constructor(csm, "levels"),
    "corgm": Constructor(corgm, "levels", has_level_parameters=True),
    "ar1m": Constructor(ar1m, "serial"),
    "ar2m": Constructor(ar2m, "serial"),
    "ar3m": Constructor(ar3m, "serial"),
    "toeplitzm": Constructor(toeplitzm, "serial"),
    "bandm": Constructor(bandm, "serial"),
    "mam": Constructor(mam, "serial"),
    "antem": Constructor(antem, "serial"),
    "fam": Constructor(fam, "levels", has_level_parameters=True),
    "rrm": Constructor(rrm, "levels", is_singular=True, has_level_parameters=True),
    "sar": Constructor(sar, "neighbours"),
    "car": Constructor(car, "neighbours"),
    "ownm": Constructor(ownm, "levels"),
    "maternm": Constructor(maternm, "coordinates"),
    "metricm": Constructor(metricm, "coordinates"),
}

# Other names in sommer. They are not accepted: the error for an unknown name offers the call to write.
ALIASES: dict[str, str] = {
    "corm": "csm(x)",
    "corvm": "csm(x)",
    "corhm": 'csm(x, variance="heterogeneous")',
    "ma1m": "mam(x, order=1)",
    "ma2m": "mam(x, order=2)",
}
