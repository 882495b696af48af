"""The predictions of a generalised model, on the scale of its response."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import pandas as pd

from sommerpy.glmm.families import Observations
from sommerpy.inference.response.family import FittedFamily
from sommerpy.results.mixed import MixedModelResults


class ResponseMethods(MixedModelResults):
    _records: Observations

    @cached_property
    def _fitted_family(self) -> FittedFamily:  # type: ignore[override]
        return FittedFamily(self.design, self.estimate, self._records, self.integration == "ep")

    def predict(
        self, newdata: pd.DataFrame | None = None, random: bool = True, *, which: str = "mean", marginal: bool = False
    ) -> Any:
        """As for a Gaussian fit, but on the scale of the response.

        Parameters
        ----------
        newdata : DataFrame, optional
        random : bool
        which : {"mean", "linear", "probability"}
            The expected response, which for a score is the mean class; η, offset included; or a frame with a column
            for each class of an `Ordinal`.
        marginal : bool
            Average over the random effects that are left out: all of them with ``random=False``, and else those of
            unseen levels. Without it they are zero, which gives the mean of a median level.
        """
        if which == "linear" and not marginal:
            return super().predict(newdata, random)
        rows, transformed = self._predicted(newdata, random, which, marginal)
        assert transformed is not None
        found = rows.labelled(transformed.values, transformed)
        return found if transformed.by_class else found.rename(self.design.response.name)
