"""Every covariance family, by the name that users write in `vsm`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from sommerpy.covariance.diagonal import atm, dsm, ism
from sommerpy.covariance.factor import Factor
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
}

# Other names in sommer. They are not accepted: the error for an unknown name offers the call to write.
ALIASES: dict[str, str] = {
    "corm": "csm(x)",
    "corvm": "csm(x)",
    "corhm": 'csm(x, variance="heterogeneous")',
    "ma1m": "mam(x, order=1)",
    "ma2m": "mam(x, order=2)",
}
