"""Approximate reliabilities on the pcg route, against those of the exact route.

    python benchmarks/reliability.py [CASE ...] [--scale 1] [--cache FOLDER]

For each random term it prints the mean and the largest error over all effects, the mean error that the fit claims, and
the largest gap between the breeding values. --cache keeps the exact answers.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from workloads import labels

import sommerpy as sp

ANIMAL = "~ vsm(ism(id), Gu=K)"
VARIANCES = [1.0, 2.25]


def exchangeable(size, correlation):
    return (1 - correlation) * np.eye(size) + correlation


def population(rng, size, generations=10, family=100, herd=100, litter=1, confined=False, selected=False):
    """A row for each animal. A sire has about `family` offspring, in one herd if he is `confined`."""
    cohort = size // generations
    size = cohort * generations
    sire, dam = np.full((2, size), -1)
    herds = np.arange(size) // cohort * cohort + rng.integers(max(cohort // herd, 1), size=size)
    values = rng.standard_normal(size)
    y = values + rng.normal(0, 1.5, size)
    for first in range(cohort, size, cohort):
        born = slice(first, first + cohort)
        males = (
            first - cohort + (np.argsort(-y[first - cohort : first - cohort // 2]) if selected else np.arange(cohort))
        )
        of_litter = np.arange(cohort) // litter
        ranks = rng.integers(max(cohort // family, 2), size=cohort)[of_litter]
        sire[born] = males[ranks]
        dam[born] = rng.integers(first - cohort // 2, first, size=cohort)[of_litter]
        if confined:
            herds[born] = first + ranks * family // herd
        values[born] = (values[sire[born]] + values[dam[born]]) / 2 + np.sqrt(0.5) * values[born]
        y[born] = values[born] + rng.normal(0, 1.5, cohort)
    ids = labels("a", np.arange(size)).astype(object)
    parents = {name: np.where(p < 0, None, ids[p]) for name, p in (("sire", sire), ("dam", dam))}
    return pd.DataFrame({"id": ids, **parents, "herd": labels("h", herds), "y": y})


def pedigree_of(animals, groups=None):
    return sp.pedigree(animals[["id", "sire", "dam"]], groups)


def model(data, K, random=ANIMAL, fixed="y ~ herd", **options):
    return sp.MixedModel.from_formula(fixed, data, random, context={"K": K}, **options)


def plain(rng, scale, size=20_000, recorded=1.0, **options):
    animals = population(rng, round(scale * size), **options)
    has_record = animals["dam"].notna() & (rng.random(len(animals)) < recorded)
    return model(animals[has_record], pedigree_of(animals)), VARIANCES


def traits(rng, scale):
    animals = population(rng, round(scale * 30_000))
    data = pd.concat([animals.dropna().assign(trait=trait) for trait in "abc"], ignore_index=True)
    data = data.assign(y=data["y"] + rng.standard_normal(len(data)))[rng.random(len(data)) > 0.2]
    terms = "~ vsm(usm(trait), ism(id), Gu=K)", "y ~ 0 + trait:herd"
    known = [exchangeable(3, 0.5), 2.25 * exchangeable(3, 0.3)]
    return model(data, pedigree_of(animals), *terms, rcov="~ vsm(usm(trait), ism(id))"), known


def groups(rng, scale):
    animals = population(rng, round(scale * 20_000), herd=20)
    size = len(animals)
    names = labels("group", np.arange(50))
    for parent, lost in (("sire", 0.1), ("dam", 0.05)):
        is_unknown = animals[parent].isna() | (rng.random(size) < lost)
        animals[parent] = animals[parent].mask(
            is_unknown, names[np.arange(size) * 10 // size * 5 + rng.integers(5, size=size)]
        )
    return model(animals[size // 10 :], pedigree_of(animals, list(names))), VARIANCES


def repeated(rng, scale, random=f"{ANIMAL} + pe", known=(1.0, 0.5, 2.25)):
    """One to six weighted records of each animal, on days of a lactation."""
    animals = population(rng, round(scale * 10_000))
    data = animals.dropna()
    data = data.loc[data.index.repeat(rng.integers(1, 7, len(data)))].reset_index(drop=True)
    count = len(data)
    data = data.assign(pe=data["id"], day=rng.uniform(5, 305, count), w=rng.uniform(0.5, 2, count))
    data["y"] += rng.standard_normal(count)
    return model(data, pedigree_of(animals), random, weights="w"), list(known)


def maternal(rng, scale):
    animals = population(rng, round(scale * 20_000), litter=2)
    random = "~ strm(direct=id, maternal=dam, Gu=K) + nurse"
    data = animals.dropna().assign(nurse=animals["dam"])
    return model(data, pedigree_of(animals), random), [np.array([[1.0, -0.2], [-0.2, 0.5]]), 0.3, 2.0]


def single_step(rng, scale, markers, typed, young):
    """The genotyped are the `young` last ones, of whom a third have no record, or else come from four generations."""
    animals = population(rng, round(scale * 20_000))
    size, typed, markers = len(animals), round(scale * typed), round(scale * markers)
    cohort = size // 10
    strands = rng.random((2, size, markers)) < rng.uniform(0.1, 0.9, markers)
    for first in range(cohort, size, cohort):
        born = slice(first, first + cohort)
        for strand, role in zip(strands, ("sire", "dam")):
            parents = pd.Index(animals["id"]).get_indexer(animals[role][born])
            strand[born] = np.where(rng.random((cohort, markers)) < 0.5, *strands[:, parents])
    chosen = np.arange(size - typed, size) if young else size - 1 - rng.permutation(4 * cohort)[:typed]
    calls = pd.DataFrame(strands[:, chosen].sum(axis=0, dtype=np.int8), animals["id"][chosen])
    H = sp.H_mat(pedigree_of(animals), sp.A_mat(calls))
    return model(animals[cohort : size - (typed // 3 if young else cohort)], H), VARIANCES


CURVE = "usm(leg(day, 2))"
CASES = {
    "animal": partial(plain, size=100_000),
    "animal_traits": traits,
    "single_step": partial(single_step, markers=5000, typed=3000, young=False),
    "single_step_few_markers": partial(single_step, markers=1000, typed=3000, young=True),
    "groups": groups,
    "small_herds": partial(plain, herd=3),
    "confined_sires": partial(plain, family=25, herd=50, confined=True),
    "litters": partial(plain, litter=10),
    "selection": partial(plain, selected=True, generations=20),
    "inbred": partial(plain, size=10_000, generations=50, family=50, litter=4),
    "inbred_few_records": partial(plain, size=10_000, generations=50, family=50, litter=4, recorded=0.05),
    "repeated": repeated,
    "regression": partial(
        repeated,
        random=f"~ vsm({CURVE}, ism(id), Gu=K) + vsm({CURVE}, ism(pe))",
        known=(exchangeable(3, 0.3), 0.5 * exchangeable(3, 0.1), 2.25),
    ),
    "maternal": maternal,
}


def compare(name, scale, cache):
    mixed, known = CASES[name](np.random.default_rng(1), scale)
    file = cache and cache / f"{name}-{scale}.pickle"
    if file and file.exists():
        truth = pd.read_pickle(file)
    else:
        exact = mixed.fit(covPar=known)
        truth = list(zip(exact.blups.values(), exact.reliability.values()))
        if file:
            pd.to_pickle(truth, file)
    fit = mixed.fit(covPar=known, control={"solve": {"method": "pcg"}})
    for position, (values, reliabilities) in enumerate(truth):
        began = time.process_time()
        found = fit.reliability[position]
        seconds = time.process_time() - began
        claim = found.attrs.get("approximation", {"mean_error": 0.0, "draws": 0})
        errors = (found - reliabilities).to_numpy()
        gap = (fit.blups[position] - values).abs().max(axis=None)
        print(
            f"{name + f'[{position}]':<27}{errors.size:>8,}{errors.mean():>+9.4f}{abs(errors).mean():>8.4f}"
            f"{abs(errors).max():>8.3f}{claim['mean_error']:>9.4f}{claim['draws']:>7}{seconds:>9.1f}{gap:>9.0e}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--cache", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore", sp.ModelWarning)
    print(f"{'case[term]':<27} effects     bias    mean largest  claimed  draws  seconds   values")
    for case in args.cases:
        compare(case, args.scale, args.cache)
