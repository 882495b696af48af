"""Small, hard, seeded mixed models. Each is written twice: as formulas, and as dense matrices for the judge."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import hard_problems_dense as dense
import numpy as np
import pandas as pd
from hard_problems_dense import Dense, Family, Part
from numpy.random import Generator


@dataclass(frozen=True)
class Layout:
    """Records without a response, and for each term (the residual last) its dense form and its true Σ."""

    data: pd.DataFrame
    random: str | None
    terms: list[tuple[Part, np.ndarray]]
    rcov: str = "units"
    fixed: str | None = None  # a factor, beside the intercept
    G: np.ndarray | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Case:
    """`layout.data` has the response `scale` · `dense.y`."""

    kind: str
    layout: Layout
    dense: Dense
    scale: float


def indicators(values: Any) -> np.ndarray:
    return (np.asarray(values)[:, None] == np.unique(values)).astype(float)


def part(family: Family, level: Any, U: np.ndarray | None = None, G: np.ndarray | None = None) -> Part:
    level = np.asarray(level)
    K = np.equal.outer(level, level).astype(float) if G is None else G[np.ix_(level, level)]
    return Part(family, np.ones((len(level), 1)) if U is None else U, K)


def variance(rng: Generator) -> np.ndarray:
    return np.array([[rng.choice([0.0, 0.0, 0.05, 0.5, 2.0, 100.0])]])


def noise(data: pd.DataFrame, size: float = 1.0) -> tuple[Part, np.ndarray]:
    return part(dense.diagonal(), data.index), np.array([[size]])


def awkward(rng: Generator, q: int) -> np.ndarray:
    """A covariance that is zero, has correlations of ±1, has a dead first level, is a Heywood case, or is ordinary."""
    loadings = rng.uniform(0.5, 1.5, q) * rng.choice([1, 1, 1, -1], q)
    specific = rng.uniform(0.2, 0.8, q)
    match rng.choice(["zero", "one", "one", "dead", "heywood", "heywood", "ordinary", "ordinary"]):
        case "zero":
            return np.zeros((q, q))
        case "one":
            specific[:] = 0
        case "dead":
            loadings[0] = specific[0] = 0
        case "heywood":
            specific[0] = 0
    return np.outer(loadings, loadings) + np.diag(specific)


def serial(rng: Generator, q: int) -> np.ndarray:
    return rng.choice([0.0, 0.3, 1.0, 3.0]) * rng.choice([-1.0, -0.6, 0.0, 0.5, 0.9, 1.0]) ** dense.lags(q)


def kinship(rng: Generator, size: int) -> np.ndarray:
    """Near singular: fewer markers than lines, or lines that are almost clones."""
    markers = rng.standard_normal((size, rng.choice([size // 2, 2 * size])))
    markers[1] = markers[0] + 1e-3 * rng.standard_normal(markers.shape[1])
    return markers @ markers.T / markers.shape[1] + rng.choice([1e-8, 1e-5, 1e-2]) * np.eye(size)


def grid(rng: Generator, lost: float, **sizes: int) -> pd.DataFrame:
    """A full factorial less some records. The first three levels of the first factor stay whole."""
    data = pd.MultiIndex.from_product([range(size) for size in sizes.values()], names=list(sizes)).to_frame(index=False)
    return data[(rng.random(len(data)) >= lost) | (data.iloc[:, 0] < 3)].reset_index(drop=True)


def one_way(rng: Generator) -> Layout:
    sizes = np.r_[rng.integers(3, 30), rng.choice([1, 1, 2, 3, 10], rng.integers(2, 6))]
    data = pd.DataFrame({"id": np.repeat(np.arange(len(sizes)), sizes)})
    return Layout(data, "id", [(part(dense.diagonal(), data["id"]), variance(rng)), noise(data)])


def crossed(rng: Generator) -> Layout:
    data = grid(rng, 0.0, id=rng.integers(3, 6), env=rng.integers(2, 5))
    data = data.loc[data.index.repeat(np.r_[8, 2, rng.choice([1, 1, 1, 2, 6], len(data) - 2)])].reset_index(drop=True)
    levels = data["id"], data["env"], data["id"] * 10 + data["env"]
    terms = [(part(dense.diagonal(), level), variance(rng)) for level in levels]
    return Layout(data, "id + env + id:env", [*terms, noise(data)])


def slopes(rng: Generator) -> Layout:
    data = grid(rng, 0.4, id=rng.integers(4, 9), visit=5)
    data["x"] = (data["visit"] + rng.choice([-2, 0, 5])) * rng.choice([0.3, 1.0])
    term = part(dense.factors(2, 2), data["id"], np.column_stack([np.ones(len(data)), data["x"]]))
    return Layout(data, "vsm(usm(cbind(1, x)), ism(id))", [(term, awkward(rng, 2)), noise(data)])


def genomic(rng: Generator) -> Layout:
    data = pd.DataFrame({"id": np.arange(rng.integers(12, 40))})
    G = kinship(rng, len(data))
    terms = [(part(dense.diagonal(), data["id"], G=G), variance(rng)), noise(data, rng.choice([0.01, 1.0]))]
    return Layout(data, "vsm(ism(id), Gu=G)", terms, G=G)


def traits(rng: Generator) -> Layout:
    q, size = rng.integers(2, 4), rng.integers(14, 22)
    data, G = grid(rng, 0.1, id=size, env=q), kinship(rng, size)
    U, family = indicators(data["env"]), dense.factors(q, q)
    terms = [(part(family, data["id"], U, G), awkward(rng, q)), (part(family, data["id"], U), 0.3 + 0.7 * np.eye(q))]
    return Layout(data, "vsm(usm(env), ism(id), Gu=G)", terms, "vsm(usm(env), ism(id))", "env", G)


def trial(shape: str, q: int, family: Family, truth: Callable = awkward) -> Callable[[Generator], Layout]:
    """Lines in q environments with up to two plots each. Some have a G, and some a variance for each environment."""

    def layout(rng: Generator) -> Layout:
        size = rng.integers(q + 1, q + 5)
        data = grid(rng, rng.choice([0.0, 0.2, 0.4]), id=size, env=q, rep=2)
        U, G = indicators(data["env"]), kinship(rng, size) if rng.random() < 0.3 else None
        random = f"vsm({shape}, ism(id){'' if G is None else ', Gu=G'})"
        term = part(family, data["id"], U, G), truth(rng, q)
        if rng.random() < 0.7:
            return Layout(data, random, [term, noise(data, 0.5)], fixed="env", G=G)
        errors = part(dense.diagonal(q), data.index, U), np.diag(rng.choice([0.05, 0.5, 2.0], q))
        return Layout(data, random, [term, errors], "vsm(dsm(env), ism(units))", "env", G)

    return layout


def repeated(shape: str, family: Family) -> Callable[[Generator], Layout]:
    """Subjects seen up to five times, with correlated errors."""

    def layout(rng: Generator) -> Layout:
        data = grid(rng, 0.25, id=rng.integers(5, 11), env=5)
        errors = part(family, data["id"], indicators(data["env"])), rng.choice([-0.7, 0.0, 0.5, 0.9]) ** dense.lags(5)
        terms = [(part(dense.diagonal(), data["id"]), variance(rng)), errors]
        return Layout(data, "id", terms, f"vsm({shape}, ism(id))")

    return layout


def field_trial(rng: Generator) -> Layout:
    data = grid(rng, 0.15, col=rng.integers(4, 7), row=rng.integers(5, 8))
    columns, rows = data["col"].nunique(), data["row"].nunique()
    family = dense.scaled(dense.product(dense.autoregressive(columns), dense.autoregressive(rows)))
    U = np.eye(columns * rows)[data["col"] * rows + data["row"]]
    truth = np.kron(serial(rng, columns), rng.choice([0.3, 0.9]) ** dense.lags(rows))
    terms = [(part(family, np.zeros(len(data)), U), truth), noise(data, rng.choice([0.05, 1.0]))]
    return Layout(data, "vsm(ar1m(col), ar1m(row))", terms)


KINDS: dict[str, Callable[[Generator], Layout]] = {
    "one-way": one_way,
    "crossed": crossed,
    "slopes": slopes,
    "genomic": genomic,
    "traits": traits,
    "dsm": trial("dsm(env)", 3, dense.diagonal(3)),
    "usm 2": trial("usm(env)", 2, dense.factors(2, 2)),
    "usm 4": trial("usm(env)", 4, dense.factors(4, 4)),
    "csm": trial("csm(env)", 3, dense.scaled(dense.uniform(3))),
    "csm het": trial("csm(env, variance='heterogeneous')", 3, dense.scaled(dense.uniform(3), each=True)),
    "corgm": trial("corgm(env)", 3, dense.scaled(dense.correlations(3))),
    "fam 1": trial("fam(env)", 4, dense.factors(4, 1, specific=True)),
    "fam 2": trial("fam(env, k=2)", 5, dense.factors(5, 2, specific=True)),
    "rrm": trial("rrm(env, k=2)", 4, dense.factors(4, 2)),
    "ar1m": trial("ar1m(env)", 4, dense.scaled(dense.autoregressive(4)), serial),
    "ar2m": trial("ar2m(env)", 4, dense.scaled(dense.autoregressive(4, 2)), serial),
    "metricm": trial("metricm(env)", 4, dense.scaled(dense.exponential(np.arange(4.0))), serial),
    "ar1m errors": repeated("ar1m(env)", dense.scaled(dense.autoregressive(5))),
    "mam errors": repeated("mam(env)", dense.scaled(dense.moving_average(5))),
    "field": field_trial,
}


def make(number: int, seed: int = 1) -> Case:
    """The kinds take turns. A quarter of the cases use ML, and half are in very small or very large units."""
    rng, kind = np.random.default_rng([seed, number]), list(KINDS)[number % len(KINDS)]
    layout = KINDS[kind](rng)
    data = layout.data
    values, vectors = np.linalg.eigh(sum(term.covariance(truth) for term, truth in layout.terms))
    y = vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T @ rng.standard_normal(len(data))
    y, scale = 3 + y / y.std(), rng.choice([1.0, 1.0, 1e-6, 1e6])
    data["y"] = scale * y
    X = indicators(data[layout.fixed]) if layout.fixed else np.ones((len(data), 1))
    return Case(kind, layout, Dense(y, X, [term for term, _ in layout.terms], rng.random() > 0.25), scale)
