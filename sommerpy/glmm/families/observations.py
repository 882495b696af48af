"""A family bound to a model's records. Each trait of a `familym` is one part, and any other family the only one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sommerpy.base.arrays import Array, members
from sommerpy.base.labels import label_text, locate, near_misses
from sommerpy.base.messages import few
from sommerpy.covariance.factor import Parameter
from sommerpy.design.build import Design
from sommerpy.glmm.families.catalogue import familym, members_of, part_for
from sommerpy.glmm.families.part import Part, Trait
from sommerpy.glmm.families.quadrature import Tilted

Dispersion = Array | float


@dataclass(frozen=True, eq=False)
class Observations:
    """Arrays are over the records used, and unweighted. η includes the offset.

    A `dispersion` is the record's residual variance, before any weight. Counts and proportions have none, unless they
    are liabilities.
    """

    parts: tuple[Part, ...]
    sources: tuple[Trait, ...]
    given: Any
    estimate_alpha: bool = False

    @classmethod
    def of(cls, design: Design, family: Any, estimate_alpha: bool = False) -> Observations:
        """This checks the response."""
        traits = _traits(design, family)
        parts = tuple(map(_bound, members_of(family), traits))
        return cls(parts, traits, family, estimate_alpha)

    def _each(self, *arrays: Dispersion) -> Iterator[tuple[Any, ...]]:
        """Each part, with its own rows of the arrays."""
        size = len(self.y)
        whole = [np.full(size, array, dtype=float) if np.ndim(array) == 0 else np.asarray(array) for array in arrays]
        for part, trait in zip(self.parts, self.sources):
            yield part, *(array[trait.rows] for array in whole)

    def _joined(self, pieces: Sequence[Array]) -> Array:
        if len(pieces) == 1:
            return pieces[0]
        whole = np.empty((len(self.y), *pieces[0].shape[1:]), np.result_type(*pieces))
        for piece, trait in zip(pieces, self.sources):
            whole[trait.rows] = piece
        return whole

    def _gather(self, method: Callable[..., Any], *arrays: Dispersion) -> Any:
        """The parts' answers, put in the order of the records. Each is an array or a tuple of them."""
        answers = [method(*arguments) for arguments in self._each(*arrays)]
        if isinstance(answers[0], tuple):
            return tuple(map(self._joined, zip(*answers)))
        return self._joined(answers)

    # The records

    @property
    def y(self) -> Array:
        return self.sources[0].design.response.values

    @cached_property
    def prior(self) -> Array:
        """The weights times the binomial trials."""
        return self._gather(lambda part: part.prior)

    @cached_property
    def traits(self) -> Array:
        """The number of each record's part."""
        return self._joined([np.full(len(part.y), number) for number, part in enumerate(self.parts)])

    @cached_property
    def ends(self) -> Array:
        """−1 or +1 where the density keeps rising as η goes to that infinity, and else 0."""
        return self._gather(lambda part: part.ends)

    @cached_property
    def is_liability(self) -> Array:
        """Where the record is η + e, with e ~ N(0, dispersion / prior), known exactly or within an interval."""
        return self._gather(lambda part: part.is_liability)

    @cached_property
    def is_score(self) -> Array:
        """Where it is ordinal, or the 0 or 1 of one trial."""
        return self._gather(lambda part: part.is_score)

    @property
    def has_dispersion(self) -> Array:
        return np.array([part.has_dispersion for part in self.parts])[self.traits]

    @cached_property
    def liability_variance(self) -> Array:
        """That of the residual which the link of a binomial or ordinal record stands for, and else NaN."""
        return np.array([part.liability_variance for part in self.parts])[self.traits]

    @property
    def has_likelihood(self) -> bool:
        """False for a quasi-likelihood, and where W links the records."""
        design = self.sources[0].design
        is_linked = design.weight_root is not None and design.weights is None
        return not is_linked and all(part.has_density for part in self.parts)

    @property
    def notes(self) -> list[str]:
        """On responses that can be fitted, but probably not as the user meant."""
        return [note for part, trait in zip(self.parts, self.sources) for note in part.notes(trait)]

    @property
    def limit_notes(self) -> list[str]:
        """On estimates of the families' own parameters that have reached a limit."""
        return [note for part in self.parts for note in part.limit_notes(self.estimate_alpha)]

    def start(self) -> Array:
        """An η near the data."""
        return self._gather(lambda part: part.start())

    # The families' own parameters

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """They start at their current `values`."""
        return tuple(
            parameter if trait.label is None else replace(parameter, name=f"{trait.label}: {parameter.name}")
            for part, trait in zip(self.parts, self.sources)
            for parameter in part.parameters(self.estimate_alpha)
        )

    @property
    def values(self) -> Array:
        return np.array([parameter.start for parameter in self.parameters])

    def at(self, values: Array) -> Observations:
        counts = [len(part.parameters(self.estimate_alpha)) for part in self.parts]
        own = np.split(np.asarray(values, dtype=float), np.cumsum(counts)[:-1])
        return replace(self, parts=tuple(part.at(piece) for part, piece in zip(self.parts, own)))

    def best_at(self, eta: Array, dispersion: Dispersion) -> tuple[Observations, Array]:
        """With the free parameters of greatest likelihood at this η, and η as they move it."""
        found = []
        for (part, own, phi), trait in zip(self._each(eta, dispersion), self.sources):
            is_held = all(parameter.fixed for parameter in part.parameters(self.estimate_alpha))
            found.append((part, own) if is_held else part.best_at(own, phi, trait))
        parts, etas = zip(*found)
        return replace(self, parts=parts), self._joined(etas)

    @property
    def family(self) -> Any:
        """As the user gave it, with the current `values`."""
        if not isinstance(self.given, familym):
            return self.parts[0].family
        return familym(self.given.by, {label: part.family for label, part in zip(self.given.families, self.parts)})

    @property
    def description(self) -> str:
        """The families and their links, for a summary."""
        pairs = zip(self.parts, self.sources)
        return "; ".join(
            f"{t.label}: {part.description}" if t.label is not None else part.description for part, t in pairs
        )

    # The distribution

    def tilted(self, mean: Array, variance: Dispersion, dispersion: Dispersion) -> Tilted:
        """log Z = log ∫ p(y | η) N(η; mean, variance) dη, with its slope and its curvature in the mean.

        A liability's `variance` may be negative, as long as variance + dispersion / prior is positive.
        """
        return Tilted(*self._gather(lambda part, *arrays: part.tilted(*arrays), mean, variance, dispersion))

    def expected(self, eta: Array, dispersion: Dispersion = 1.0) -> Array:
        """A categorical's classes count as 0, 1, 2, … A censored record's is that of its value before censoring."""
        return self._gather(lambda part, *arrays: part.expected(*arrays), eta, dispersion)

    def variance(self, eta: Array, dispersion: Dispersion = 1.0) -> Array:
        """Of the response about `expected`."""
        return self._gather(lambda part, *arrays: part.variance(*arrays), eta, dispersion)

    def distribution(self, eta: Array, dispersion: Dispersion = 1.0) -> tuple[Array, Array]:
        """P(Y < y) and P(Y ≤ y). Under the model, a uniform draw between the two is uniform on (0, 1)."""
        return self._gather(lambda part, *arrays: part.distribution(*arrays), eta, dispersion)

    def draw(self, eta: Array, dispersion: Dispersion, rng: np.random.Generator, errors: Array | None = None) -> Array:
        """New responses, as `y` holds them, for an η of records × replicates.

        `errors` of the same shape are the residuals e of the liability records. Without them all are independent.
        """
        responses = np.empty(eta.shape)
        is_given = self.is_liability & (errors is not None)
        for part, rows, given, phi in self._each(np.arange(len(eta)), is_given, dispersion):
            if errors is not None and given.any():
                at = rows[given]
                responses[at] = part.take((given, None)).observe(eta[at] + errors[at])
            if not given.all():
                at = rows[~given]
                responses[at] = part.take((~given, None)).draw(eta[at], phi[~given, None], rng)
        return responses

    def impossible(self, eta: Array) -> Array:
        """Where η stands for no mean, as it can under a link that does not cover the whole line."""
        return self._gather(lambda part, own: part.impossible(own), eta)

    @property
    def link_names(self) -> list[str]:
        return [part.link_name for part in self.parts]

    def link_name(self, records: Array) -> str:
        """That of the first of the records in this mask, which may have a column for each replicate."""
        return self.link_names[self.traits[records.nonzero()[0][0]]]

    # Penalised quasi-likelihood

    def first_dispersion(self) -> Array:
        """A guess from the spread of each trait's records, before anything is fitted."""
        return np.array([part.spread() if part.has_dispersion else 1.0 for part in self.parts])[self.traits]

    def working(self, eta: Array, dispersion: Dispersion = 1.0) -> tuple[Array, Array]:
        """z and w, such that the record behaves like z ~ N(η, dispersion / w)."""
        return self._gather(lambda part, *arrays: part.working(*arrays), eta, dispersion)

    def towards(self, eta: Array, target: Array) -> Array:
        """The next point of linearisation, on the way to the target."""
        return self._gather(lambda part, *arrays: part.towards(*arrays), eta, target)

    def pearson(self, eta: Array, dispersion: Dispersion = 1.0) -> Array:
        return self._gather(lambda part, *arrays: part.pearson(*arrays), eta, dispersion)

    def deviance_residuals(self, eta: Array, dispersion: Dispersion = 1.0) -> Array:
        return self._gather(lambda part, *arrays: part.deviance_residuals(*arrays), eta, dispersion)

    def deviance(self, eta: Array, dispersion: Dispersion = 1.0) -> float:
        """It is not divided by the dispersion."""
        return sum(part.deviance(*arrays) for part, *arrays in self._each(eta, dispersion))


def trait_numbers(family: familym, labels: pd.Series) -> Array:
    """The position of each record's trait among the families."""
    if (missing := labels.isna()).any():
        raise ValueError(
            f"familym: {family.by!r} is missing in {missing.sum():,} rows ({few(labels.index[missing])}), which "
            "therefore have no family. Fill it in, or drop those records."
        )
    known = list(family.families)
    numbers = locate(labels, known)
    if (numbers < 0).any():
        absent = labels[numbers < 0].drop_duplicates()
        advice = near_misses(absent, known) or "Give each trait one, such as Gaussian(), or drop its records."
        raise ValueError(f"familym has no family for {few(absent)} of {family.by!r}, only for {few(known)}. {advice}")
    return numbers


def _traits(design: Design, family: Any) -> tuple[Trait, ...]:
    whole = Trait(design, slice(None))
    if not isinstance(family, familym):
        return (whole,)
    labels = whole.column(family.by)
    rows = members(numbers := trait_numbers(family, labels))
    if len(rows) < len(family.families):
        unused = [label for number, label in enumerate(family.families) if number not in numbers]
        raise ValueError(
            f"familym has a family for {few(unused)}, but no record that is used has that {family.by!r}; they have "
            f"{few(labels.drop_duplicates())}. Remove it from familym, or check the trait's responses."
        )
    return tuple(Trait(design, own, label_text(label)) for own, label in zip(rows, family.families))


def _bound(family: Any, trait: Trait) -> Part:
    kind = part_for(family)
    response = trait.design.response
    if response.trials is not None and not kind.takes_trials:
        advice = "Pass family=sm.families.Binomial()"
        if trait.label is not None:
            advice = "Beside other families, give a binomial trait as proportions, with its trials in weights="
        raise ValueError(f"{response.name} is a binomial response. {advice}.")
    if response.classes is not None and not kind.takes_classes:
        raise ValueError(f"{trait.name} is an ordered categorical, which only Ordinal takes. Give all traits numbers.")
    if np.ptp(trait.y) == 0:
        only = f"{trait.y[0]:g}" if response.classes is None else few(response.classes[[int(trait.y[0])]])
        raise ValueError(f"{trait.name} is {only} in every record, so it has no variance. Drop that trait.")
    return kind.bind(family, trait)
