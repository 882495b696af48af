"""Seeded workloads of the size of a whole breeding programme, for speed.py."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import linalg
from workloads import Workload, breed, exchangeable_root, genotype, herd_years, labels, stack

FOUNDERS = 60
COHORT = 300
FAMILY = 20
CHROMOSOMES = 10
COLUMN_EFFECTS = "vsm(dsm(env), ism(col))"
FIELDS = "~ dsumm(vsm(ar1m(col), ar1m(row)), by=env)"


class Lines(NamedTuple):
    pedigree: pd.DataFrame
    markers: pd.DataFrame

    def values(self, rng: Generator, traits: int) -> np.ndarray:
        """Independent genetic values, each of unit variance."""
        totals = self.markers.to_numpy() @ rng.normal(size=(self.markers.shape[1], traits))
        return (totals - totals.mean(axis=0)) / totals.std(axis=0)


def doubled_haploids(rng: Generator, cycles: int, size: int) -> Lines:
    """Each cycle crosses lines of the two before it. There are 2,000 markers, on chromosomes of two Morgans."""
    calls = [2 * rng.binomial(1, rng.uniform(0.15, 0.85, 2_000), (FOUNDERS, 2_000)).astype(np.int8)]
    parents = [np.full((FOUNDERS, 2), -1)]
    switch = np.tile(np.r_[0.5, np.full(199, 0.01)], CHROMOSOMES)
    for _ in range(cycles):
        known = np.vstack(calls)
        recent = np.arange(len(known))[-2 * size :]
        crosses = [rng.choice(recent, 2, replace=False) for _ in range(-(-size // FAMILY))]
        pairs = np.repeat(crosses, FAMILY, axis=0)[rng.permutation(size)]
        strand = np.logical_xor.accumulate(rng.random((size, 2_000)) < switch, axis=1)
        calls.append(np.where(strand, known[pairs[:, 0]], known[pairs[:, 1]]))
        parents.append(pairs)
    ids = labels("g", np.arange(FOUNDERS + cycles * size))
    named = np.append(ids, None)[np.vstack(parents)]
    pedigree = pd.DataFrame({"id": ids, "sire": named[:, 0], "dam": named[:, 1]})
    return Lines(pedigree, pd.DataFrame(np.vstack(calls), ids))


def ar1_root(size: int, rho: float) -> np.ndarray:
    return linalg.cholesky(linalg.toeplitz(rho ** np.arange(size)), lower=True)


def field(rng: Generator, entries: np.ndarray) -> pd.DataFrame:
    """Two plots of each entry in 12 columns, with the errors of the trial in y."""
    rows = len(entries) // 6
    plots = pd.MultiIndex.from_product([range(1, 13), range(1, rows + 1)], names=["col", "row"]).to_frame(index=False)
    plots["line"] = np.r_[rng.permutation(entries), rng.permutation(entries)][: len(plots)]
    errors = ar1_root(12, rng.uniform(0, 0.4)) @ rng.normal(size=(12, rows)) @ ar1_root(rows, rng.uniform(0.2, 0.7)).T
    errors = rng.uniform(0.7, 1.4) * errors + rng.normal(0, rng.uniform(0, 0.4), (12, 1))
    return plots.assign(y=rng.normal(20, 3) + errors.ravel())


def trial_series(rng: Generator, years: int, sites: int, entries: int) -> tuple[pd.DataFrame, Lines]:
    """A line is tested for up to three years: a fifth reach the second, and a fifteenth the third. Six checks stay."""
    lines = doubled_haploids(rng, years + 2, COHORT)
    scores = np.column_stack([lines.values(rng, 3), rng.normal(size=len(lines.markers))])
    cohorts = FOUNDERS + np.arange((years + 2) * COHORT).reshape(-1, COHORT)
    trials = []
    for year in range(years):
        carried = np.r_[:6, cohorts[year, : COHORT // 15], cohorts[year + 1, : COHORT // 5]]
        specific = lines.values(rng, sites)
        for site in range(sites):
            loadings = [rng.uniform(0.6, 1.2), rng.normal(0, 0.45), rng.normal(0, 0.3), rng.uniform(0.2, 0.5)]
            genetic = scores @ loadings + rng.uniform(0.3, 0.6) * specific[:, site] + rng.normal(0, 0.3, len(scores))
            trial = field(rng, np.r_[carried, rng.permutation(cohorts[year + 2])[: entries - len(carried)]])
            line = trial.pop("line")
            trials.append(
                trial.assign(env=f"{year}-{site}", id=lines.markers.index[line], y=trial["y"] + genetic[line])
            )
    return pd.concat(trials, ignore_index=True).sample(frac=0.98, random_state=rng), lines


def met_series(rng: Generator, scale: float) -> Workload:
    """Ten years of 20 trials: 70,000 plots, three factors, 1,600 parameters."""
    data, _ = trial_series(rng, max(round(10 * scale), 1), 20, 180)
    return Workload(data, "y ~ env", f"~ vsm(fam(env, k=3), ism(id)) + {COLUMN_EFFECTS}", FIELDS)


def met_pedigree(rng: Generator, scale: float) -> Workload:
    """Five years of 10 trials, with factors for the additive effects and for the others."""
    data, lines = trial_series(rng, max(round(5 * scale), 1), 10, 180)
    random = f"~ vsm(fam(env, k=2), ism(id), Gu=K) + vsm(fam(env), ism(id)) + {COLUMN_EFFECTS}"
    return Workload(data, "y ~ env", random, FIELDS, pedigree=lines.pedigree)


def met_genomic(rng: Generator, scale: float) -> Workload:
    """Three years of 8 trials, with two factors by G."""
    data, lines = trial_series(rng, max(round(3 * scale), 1), 8, 250)
    random = f"~ vsm(fam(env, k=2), ism(id), Gu=K) + {COLUMN_EFFECTS}"
    return Workload(data, "y ~ env", random, FIELDS, markers=lines.markers[lines.markers.index.isin(data["id"])])


def in_long_form(rng: Generator, ids: pd.Index, y: np.ndarray, name: str, recorded: float) -> pd.DataFrame:
    return stack(pd.DataFrame({"id": ids}), y, name, name[0]).sample(frac=recorded, random_state=rng)


def gblup_plots(rng: Generator, scale: float) -> Workload:
    """54,000 plots of 5,000 genotyped lines, with a residual variance for each of 18 environments."""
    markers, values = genotype(rng, round(5_000 * scale), 10_000, 1)
    y = values + rng.normal(rng.normal(20, 3, 18), rng.uniform(1, 2.5, 18), (len(values), 18))
    data = in_long_form(rng, markers.index, y, "env", 0.6)
    return Workload(data, "y ~ env", "~ vsm(ism(id), Gu=K)", "~ vsm(dsm(env), ism(units))", markers=markers)


def reaction_norm(rng: Generator, scale: float) -> Workload:
    """30,000 records of 1,500 lines in 80 environments, which a kernel of six covariates relates."""
    lines = doubled_haploids(rng, 3, round(480 * scale))
    covariates = rng.normal(size=(80, 6)) / np.sqrt(6)
    y = lines.values(rng, 1) + 0.7 * lines.values(rng, 6) @ covariates.T
    data = in_long_form(rng, lines.markers.index, y + rng.normal(rng.normal(20, 3, 80), 1.2, y.shape), "env", 0.25)
    names = np.unique(data["env"])
    W = pd.DataFrame(covariates @ covariates.T + 0.05 * np.eye(80), names, names)
    random = "~ vsm(ism(id), Gu=K) + vsm(ownm(env, K=W), ism(id), Gu=K)"
    return Workload(data, "y ~ env", random, markers=lines.markers, others={"W": W})


def many_traits(rng: Generator, scale: float) -> Workload:
    """Twenty traits on 1,000 genotyped lines, with two unstructured matrices: 420 parameters."""
    lines = doubled_haploids(rng, 4, round(235 * scale))
    genetic = lines.values(rng, 20) @ ar1_root(20, 0.6).T
    y = genetic + rng.normal(size=genetic.shape) @ exchangeable_root(20, 0.3).T
    data = in_long_form(rng, lines.markers.index, y, "trait", 0.95)
    terms = "~ vsm(usm(trait), ism(id), Gu=K)", "~ vsm(usm(trait), ism(id))"
    return Workload(data, "y ~ trait", *terms, markers=lines.markers)


def lactations(rng: Generator, scale: float) -> Workload:
    """Ten test days of 18,000 cows, with genetic and permanent curves."""
    size = round(20_000 * scale)
    pedigree, genetic = breed(rng, size, 3)
    curves = (genetic + rng.normal(0, 1.2, genetic.shape)) * [2, 1, 0.6] + [25, -4, -1]
    cow, month = np.divmod(np.arange(size, 10 * size), 10)
    day = 30 * month + rng.integers(5, 35, len(cow))
    calving = rng.integers(10, size=size)
    visit = 10 * herd_years(rng, size)[cow] + (calving[cow] + month) % 10
    stage = np.searchsorted([45, 115, 265], day)
    y = np.polynomial.legendre.legval(np.interp(day, [5, 304], [-1, 1]), curves[cow].T, tensor=False)
    y += rng.normal(0, 2, visit.max() + 1)[visit] + rng.normal(0, np.take([2.5, 2, 1.7, 2], stage))
    data = pd.DataFrame({"id": labels("a", cow), "visit": labels("v", visit), "day": day, "stage": stage, "y": y})
    random = "~ vsm(usm(leg(day, 2)), ism(id), Gu=K) + vsm(usm(leg(day, 2)), ism(id))"
    return Workload(data, "y ~ visit + poly(day, 2)", random, "~ vsm(dsm(stage), ism(units))", pedigree=pedigree)


PROGRAMMES = {
    build.__name__: build
    for build in (met_series, met_pedigree, met_genomic, gblup_plots, reaction_norm, many_traits, lactations)
}
