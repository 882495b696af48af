"""Variances that are held at their values, whichever levels they belong to.

With K₁₁ = 1, σ² can hold only the first level's. So the factor becomes *absolute*: it takes over the scale, its
parameters are the variances themselves, and σ² is no parameter any more.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.base.messages import few
from sommerpy.covariance.factor import Factor, Parameter
from sommerpy.covariance.structure import Structure


def with_held_variances(structure: Structure, axis: int, held: Array) -> Structure:
    """A declared structure in which the factor on this axis has the variances `held`, except where they are NaN.

    >>> import pandas as pd
    >>> from sommerpy.covariance.diagonal import dsm
    >>> from sommerpy.covariance.structure import Scale
    >>> structure = Structure((Scale.create(), dsm(pd.Index(["a", "b"]), values=[6, 3])))
    >>> [(p.name, p.start, p.fixed) for p in with_held_variances(structure, 1, np.array([np.nan, 1])).parameters[1:]]
    [('variance[a]', 2.0, False), ('variance[b]', 1.0, True)]
    """
    sigma2 = structure.parameters[0]
    declared = structure.factors[axis]
    factor = declared.in_variances()
    assert factor is not None
    ratios = declared.at(declared.start).diagonal()
    held = _with_fixed_ratios(held, declared, ratios, sigma2)
    is_held = ~np.isnan(held)
    if sigma2.given:
        scale = sigma2.start
    elif any(p.given for p in declared.parameters if p.units):
        scale = (held / ratios)[is_held][0]
    else:
        scale = 1.0
    starts = factor.rescaled(factor.start, np.where(is_held, held / ratios, scale))

    parameters = []
    for parameter, start in zip(factor.parameters, starts):
        level = parameter.variance_of
        parameter = replace(parameter, start=float(start), reference=False)
        if level is not None and is_held[level]:
            parameter = replace(parameter, kind="scale", start=float(held[level]), fixed=True, given=True)
        elif level is not None:
            is_given = parameter.given or (level == 0 and sigma2.given)
            parameter = replace(parameter, kind="scale", fixed=False, given=is_given)
        parameters.append(parameter)

    factors = list(structure.factors)
    factors[0] = replace(factors[0], parameters=(replace(sigma2, start=1.0, fixed=True, reference=True),))
    factors[axis] = replace(factor, parameters=tuple(parameters), is_absolute=True)
    return Structure(tuple(factors))


def _with_fixed_ratios(held: Array, factor: Factor, ratios: Array, sigma2: Parameter) -> Array:
    """Also the variances that the formula fixes: as σ², or as a ratio to a first level whose variance is known."""
    fixed = [p for p in factor.parameters if p.is_held and p.units and p.start]
    if entries := [p.name for p in fixed if p.variance_of is None]:
        raise ValueError(f"{factor.name} cannot fix {few(entries)}, since it holds variances of traits. Drop fixed.")
    linked = np.array([0, *(p.variance_of for p in fixed)])
    scales = np.append(held[linked] / ratios[linked], sigma2.start if sigma2.fixed else np.nan)
    scales = scales[~np.isnan(scales)]
    if fixed and not len(scales):
        raise ValueError(
            f"{factor.name} fixes ratios to the variance of {few(factor.levels[:1])}, which is free. Fix that too, "
            "with sigma2 and fixedSigma2, or tie the variances with vcc."
        )
    if not np.allclose(scales, scales[:1], rtol=1e-8, atol=0.0):
        raise ValueError(
            f"the formula fixes other variances than the {few(held[~np.isnan(held)])} at which those of "
            f"{few(factor.levels[~np.isnan(held)])} are held. Give these values, or drop fixed and fixedSigma2."
        )
    held = held.copy()
    if len(scales):
        held[linked] = np.where(np.isnan(held[linked]), scales[0] * ratios[linked], held[linked])
    return held
