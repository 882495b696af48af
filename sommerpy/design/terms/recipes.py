"""Terms with their names resolved, before it is known which rows the fit will use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import pandas as pd

from sommerpy.covariance.structure import Scale
from sommerpy.design.codings import Coding, Groups
from sommerpy.design.problem import Origin
from sommerpy.design.terms.encoder import ingredients_of, variables_of
from sommerpy.design.terms.shaping import Shaping
from sommerpy.design.terms.smoothing import SmoothingSpline
from sommerpy.design.terms.splines import Surfaces
from sommerpy.relationship.base import Relationship


@dataclass(frozen=True, eq=False)
class Product:
    """``vsm``: σ² (K₁ ⊗ … ⊗ K_s) ⊗ A. `main` is None when the last argument has a shape."""

    text: str
    shaping: tuple[Shaping, ...]
    main: Coding | None
    scale: Scale
    Gu: Relationship | None = None
    rotation: bool = False
    name: str | None = None

    @property
    def label(self) -> str:
        return self.name or self.text

    @property
    def origin(self) -> Origin:
        main = () if self.main is None else self.main.spellings
        shaping = tuple(factor.coding.factors for factor in self.shaping)
        axes = variables_of(factor.coding for factor in self.shaping if factor.constructor.is_spatial)
        return Origin(self.text, main, shaping, axes=axes, is_surface=isinstance(self.main, SmoothingSpline))

    @property
    def codings(self) -> tuple[Coding, ...]:
        leading = [factor.coding for factor in self.shaping]
        return ingredients_of(leading if self.main is None else (*leading, self.main))


@dataclass(frozen=True, eq=False)
class Joint:
    """``strm`` and ``covm``: several terms on the same levels, with the covariance `between` them.

    If it `is_product`, that is a matrix over the terms alone, even where they have unstructured coordinates.
    """

    text: str
    members: tuple[Product, ...]
    between: Shaping
    scale: Scale
    Gu: Relationship | None
    name: str | None = None
    is_product: bool = False

    @property
    def label(self) -> str:
        return self.name or self.text

    @property
    def origin(self) -> Origin:
        origins = [member.origin for member in self.members]
        main = tuple(spelling for origin in origins for spelling in origin.main)
        axes = dict.fromkeys(name for origin in origins for name in origin.axes)
        return Origin(self.text, main, axes=tuple(axes))

    @property
    def codings(self) -> tuple[Coding, ...]:
        return tuple(coding for member in self.members for coding in member.codings)


@dataclass(frozen=True, eq=False)
class SectionSet:
    """``dsumm``: a copy of `term` for each level of `by` that is in `levels` (None for all)."""

    term: Product
    by: Groups
    levels: pd.Index | None

    @property
    def label(self) -> str:
        return self.term.label

    @property
    def codings(self) -> tuple[Coding, ...]:
        return (self.by, *self.term.codings)


@dataclass(frozen=True, eq=False)
class Sections:
    """A sum of one or more ``dsumm``, which have the same label and the same `by`."""

    members: tuple[SectionSet, ...]

    @property
    def label(self) -> str:
        return self.members[0].label

    @property
    def codings(self) -> tuple[Coding, ...]:
        return tuple(coding for member in self.members for coding in member.codings)


RandomRecipe: TypeAlias = Product | Joint | Surfaces
Recipe: TypeAlias = RandomRecipe | Sections


def products_of(recipe: Recipe) -> tuple[Product, ...]:
    match recipe:
        case Product():
            return (recipe,)
        case Joint():
            return recipe.members
        case Sections():
            return tuple(member.term for member in recipe.members)
    return ()
