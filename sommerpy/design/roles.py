"""What each column is to the model: a factor, a covariate or an axis. Its place decides, and never its values.

Where the place leaves that open, as for fractions in ``a:b``, the rest of the model settles it or it is refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sommerpy.base.messages import few
from sommerpy.design.codings import Coding, Groups
from sommerpy.design.fixed.matrix import FixedDesign
from sommerpy.design.table import Table
from sommerpy.design.terms.recipes import Product, RandomRecipe, Sections, products_of


@dataclass(frozen=True, eq=False)
class Roles:
    """The columns in each role, in the order in which the formulas name them."""

    fixed: FixedDesign
    random: Sequence[RandomRecipe]
    residual: Product | Sections

    @property
    def products(self) -> list[Product]:
        return [product for recipe in (*self.random, self.residual) for product in products_of(recipe)]

    @property
    def random_codings(self) -> list[Coding]:
        return [coding for recipe in self.random for coding in recipe.codings]

    @property
    def codings(self) -> list[Coding]:
        return [*self.random_codings, *self.residual.codings, *self.fixed.overlays]

    @property
    def factors(self) -> list[str]:
        return _once([*self.fixed.factors, *(name for coding in self.codings for name in coding.factors)])

    @property
    def covariates(self) -> list[str]:
        return _once([*self.fixed.covariates, *(name for coding in self.codings for name in coding.covariates)])

    @property
    def axes(self) -> list[str]:
        return _once(name for product in self.products for name in product.origin.axes)

    @property
    def plain_groupings(self) -> list[str]:
        """The factors that are neither an axis of a field nor the occasions of a repeated measure."""
        ordered = set(self.axes)
        for product in self.products:
            if product.origin.axes:  # as `col` is, in vsm(ism(col), ar1m(row))
                across = [factor.coding for factor in product.shaping if factor.constructor.is_identity]
                ordered.update(name for coding in (*across, product.main) if coding for name in coding.factors)
        shaping = [factor for product in products_of(self.residual) for factor in product.shaping]
        occasions = [factor.coding for factor in shaping if not factor.constructor.is_diagonal]
        codings = [coding for coding in self.codings if coding not in occasions]
        return _once(name for coding in codings for name in coding.factors if name not in ordered)

    def refuse_ambiguous(self, table: Table) -> None:
        """An undeclared column is a factor in ``a:b`` only if it is one elsewhere, and a slope only if it is not."""
        settled = self._settled_factors()
        for recipe in self.random:
            for coding in recipe.codings:
                for name in coding.undeclared:
                    is_factor_here = name in coding.factors
                    if is_factor_here != (name in settled):
                        why = "holds fractions" if is_factor_here else "is a factor elsewhere in the model"
                        raise ValueError(
                            f"{recipe.label}: {name} {why}, so here it could mean a factor or a slope. Write "
                            f"C({name}) for a factor, or cbind({name}) for a slope."
                        )
        for label, coding in self._with_variances_by_level():
            _refuse_measurements(label, coding, table)

    def _settled_factors(self) -> set[str]:
        settled = {name for coding in (*self.residual.codings, *self.fixed.overlays) for name in coding.factors}
        for coding in self.random_codings:
            settled |= set(coding.factors) - set(coding.undeclared)
        for factor in self.fixed.encoder.factors:
            if factor.levels is not None:
                settled.update(filter(factor.expression.holds_labels_of, factor.expression.columns))
        return settled

    def _with_variances_by_level(self) -> Iterator[tuple[str, Coding]]:
        """The variables whose levels need several records each, with the label of their term."""
        residual = self.residual
        is_plain = isinstance(residual, Product) and not residual.shaping and not residual.scale.parameters[0].fixed
        for product in self.products:
            for factor in product.shaping:
                if factor.constructor.has_level_parameters:
                    yield product.label, factor.coding
        for recipe in self.random:
            if is_plain and isinstance(recipe, Product) and recipe.main and not (recipe.shaping or recipe.Gu):
                yield recipe.label, recipe.main


def _refuse_measurements(label: str, coding: Coding, table: Table) -> None:
    """No model makes sense of such a factor, so a slope was probably meant."""
    if not isinstance(coding, Groups) or coding.declared:
        return
    (column,) = coding.columns(table)
    if column.kind == "real" and column.present().sum() == len(table):
        raise ValueError(
            f"{label}: {coding.text} is a factor here, but has a different value in every record "
            f"({few(column.levels(), 3)}). For a slope in a random term, write cbind({coding.text})."
        )


def _once(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
