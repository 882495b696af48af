"""Every covariance family, by the name that users write in `vsm`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from sommerpy.covariance.antedependence import antem
from sommerpy.covariance.compound import csm
from sommerpy.covariance.correlation import corgm
from sommerpy.covariance.diagonal import atm, dsm, ism
from sommerpy.covariance.distance import maternm, metricm
from sommerpy.covariance.factor import Factor
from sommerpy.covariance.factor_analytic import fam, rrm
from sommerpy.covariance.neighbours import car, sar
from sommerpy.covariance.own import ownm
from sommerpy.covariance.serial import ar1m, ar2m, ar3m, mam, toeplitzm
from sommerpy.covariance.unstructured import usm


class Constructor(NamedTuple):
    """How to build a factor, and what `build` takes first.

    That is the levels of the user's column; for a serial family, the levels in order with their gaps kept; or for
    coordinates, the distinct rows in order of first appearance.
    """

    build: Callable[..., Factor]
    argument: Literal["levels", "serial", "coordinates"]


CONSTRUCTORS: dict[str, Constructor] = {
    "ism": Constructor(ism, "levels"),
    "dsm": Constructor(dsm, "levels"),
    "atm": Constructor(atm, "levels"),
    "usm": Constructor(usm, "levels"),
    "csm": Constructor(csm, "levels"),
    "corgm": Constructor(corgm, "levels"),
    "ar1m": Constructor(ar1m, "serial"),
    "ar2m": Constructor(ar2m, "serial"),
    "ar3m": Constructor(ar3m, "serial"),
    "toeplitzm": Constructor(toeplitzm, "serial"),
    "mam": Constructor(mam, "serial"),
    "antem": Constructor(antem, "serial"),
    "fam": Constructor(fam, "levels"),
    "rrm": Constructor(rrm, "levels"),
    "sar": Constructor(sar, "levels"),
    "car": Constructor(car, "levels"),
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
