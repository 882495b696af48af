"""The bias of variances from scores, counts and proportions, and the coverage of their intervals.

python benchmarks/glmm_study.py [animals] [blocks] [peers] [speed] [--sets 30]

animals   A probit animal model, with one record on each animal of five generations. A sire has about 25 offspring.
blocks    Six blocks of eight treatments. Gaussian REML gets the same block effects, beside errors of like size.
peers     The first cell of `animals`, by PQL and by lme4's Laplace approximation.
speed     Two data sets that come with lme4 or HSAUR3, beside glmer.

The last two need an Rscript with lme4 on the PATH, and `speed` the files toenail.csv and grouseticks.csv in --data.
"""

import argparse
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special
from statsmodels.genmod import families
from threadpoolctl import threadpool_limits

import sommerpy as sp

PROBIT = families.Binomial(families.links.Probit())
GENERATIONS = 5
OFFSPRING = 25  # of a sire
BLOCK_VARIANCE = 0.5


class Cell(NamedTuple):
    classes: int
    records: int
    h2: float
    incidence: float  # of the top class. With three, the other two are equally common
    group: int  # the size of the fixed groups, or 0 for none


CELLS = [
    Cell(2, 3000, 0.4, 0.3, 0),
    Cell(2, 3000, 0.1, 0.5, 100),
    Cell(2, 3000, 0.5, 0.5, 20),
    Cell(2, 4000, 0.3, 0.2, 20),
    Cell(2, 6000, 0.5, 0.05, 20),
    Cell(2, 6000, 0.3, 0.05, 100),
    Cell(2, 6000, 0.2, 0.05, 0),
    Cell(2, 6000, 0.1, 0.2, 20),
    Cell(3, 3000, 0.5, 0.2, 20),
    Cell(3, 3000, 0.3, 0.05, 100),
    Cell(3, 3000, 0.1, 0.5, 0),
    Cell(3, 6000, 0.1, 0.05, 20),
]


def animals(cell: Cell, rng: Generator) -> pd.DataFrame:
    """The pedigree, with each animal's group and score."""
    size = cell.records
    cohort = size // GENERATIONS
    parents = np.full((2, size), -1)
    values = rng.standard_normal(size)
    for first in range(cohort, size, cohort):
        born = slice(first, first + cohort)
        parents[0, born] = first - cohort + rng.integers(cohort // OFFSPRING, size=cohort)
        parents[1, born] = first - cohort + rng.integers(cohort // 2, cohort, size=cohort)
        values[born] = values[parents[:, born]].mean(axis=0) + np.sqrt(0.5) * values[born]
    group = rng.permutation(size) // (cell.group or size)
    liability = np.sqrt(cell.h2 / (1 - cell.h2)) * values + rng.normal(0, 0.3, size)[group] + rng.standard_normal(size)
    shares = np.linspace(0, 1 - cell.incidence, cell.classes)[1:]
    score = np.digitize(liability, np.quantile(liability, shares))
    sire, dam = parents + 1
    return pd.DataFrame({"id": np.arange(size) + 1, "sire": sire, "dam": dam, "group": group, "score": score})


def animal_model(cell: Cell, data: pd.DataFrame, **options: object) -> sp.MixedModelResults:
    fixed = "score ~ C(group)" if cell.group else "score ~ 1"
    family = PROBIT if cell.classes == 2 else sp.Ordinal()
    context = {"A": sp.pedigree(data[["id", "sire", "dam"]])}
    return sp.mmes(fixed, "~ vsm(ism(id), Gu=A)", data=data, family=family, context=context, **options)


def heritability(fit: sp.MixedModelResults) -> pd.Series:
    return fit.vpredict("h2 ~ V1 / (V1 + V2)").iloc[0]


def data_sets(cell: Cell, sets: int):
    return (animals(cell, np.random.default_rng([CELLS.index(cell), number])) for number in range(sets))


def study_animals(sets: int) -> pd.DataFrame:
    """An estimate on the boundary has no standard error, and counts as a miss."""
    rows = []
    for cell in CELLS:
        fits = (animal_model(cell, data) for data in data_sets(cell, sets))
        found = pd.DataFrame([{**heritability(fit), "converged": fit.converged} for fit in fits])
        covers = (found["estimate"] - cell.h2).abs() <= 1.96 * found["std_error"]
        summary = {
            "mean": found["estimate"].mean(),
            "its error": found["estimate"].sem(),
            "covered": covers.sum(),
            "unconverged": (~found["converged"]).sum(),
        }
        rows.append(cell._asdict() | summary)
    return pd.DataFrame(rows)


def study_blocks(sets: int) -> pd.DataFrame:
    """Each mean is also given as a share of Gaussian REML's, which takes out the luck of the block effects."""
    plots = pd.MultiIndex.from_product([range(6), list("abcdefgh")], names=["block", "treatment"]).to_frame(index=False)
    rng = np.random.default_rng(0)
    found = []
    for _ in range(sets):
        eta = rng.normal(0, np.sqrt(BLOCK_VARIANCE), 6)[plots["block"]] + np.tile(np.linspace(-0.5, 0.5, 8), 6)
        responses = {
            "Gaussian": (rng.normal(eta, 0.3), "y", None),
            "counts near 10": (rng.poisson(10 * np.exp(eta)), "y", families.Poisson()),
            "logit, of 50": (rng.binomial(50, special.expit(eta - 0.5)), "binm(y, trials=50)", families.Binomial()),
            "probit, of 50": (rng.binomial(50, special.ndtr(eta - 0.5)), "binm(y, trials=50)", PROBIT),
        }
        fits = {
            name: sp.mmes(f"{left} ~ treatment", "~ block", data=plots.assign(y=y), family=family)
            for name, (y, left, family) in responses.items()
        }
        found.append({name: fit.varcomp["estimate"].iloc[0] for name, fit in fits.items()})
    table = pd.DataFrame(found)
    gaussian = table["Gaussian"]
    shares = {"share": table.mean() / gaussian.mean(), "its error": table.sub(gaussian, axis=0).sem() / gaussian.mean()}
    return pd.DataFrame({"mean": table.mean(), **shares})


def with_glmer(job: str, path: Path) -> float:
    command = ["Rscript", Path(__file__).with_name("glmm_peers.R"), job, path]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def study_peers(sets: int) -> pd.DataFrame:
    cell = CELLS[0]
    found = []
    for data in data_sets(cell, sets):
        ours = {name: heritability(animal_model(cell, data, integration=name))["estimate"] for name in ("ep", "pql")}
        with tempfile.TemporaryDirectory() as folder:
            data.to_csv(Path(folder, "animals.csv"), index=False)
            found.append(ours | {"lme4": with_glmer("animals", Path(folder, "animals.csv"))})
    return pd.DataFrame(found).agg(["mean", "sem"]).T


def study_speed(folder: Path) -> pd.DataFrame:
    """The median of 15 fits, after one that is not timed."""
    ticks = "TICKS ~ C(YEAR) + I(cHEIGHT / 100)"
    models = {
        "toenail": ("toenail.csv", "y ~ treatment * time", "~ patient", families.Binomial()),
        "ticks": ("grouseticks.csv", ticks, "~ BROOD", families.Poisson()),
        "ticks_by_chick": ("grouseticks.csv", ticks, "~ BROOD + units", families.Poisson()),
    }
    rows = {}
    for job, (file, fixed, random, family) in models.items():
        data = pd.read_csv(folder / file)
        seconds = []
        for _ in range(16):
            began = time.perf_counter()
            sp.mmes(fixed, random, data=data, family=family)
            seconds.append(time.perf_counter() - began)
        rows[job] = {"sommerpy": np.median(seconds[1:]), "glmer": with_glmer(job, folder / file)}
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["animals", "blocks"])
    parser.add_argument("--sets", type=int, default=30)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    studies = {
        "animals": lambda: study_animals(args.sets),
        "blocks": lambda: study_blocks(10 * args.sets),
        "peers": lambda: study_peers(args.sets),
        "speed": lambda: study_speed(args.data),
    }
    warnings.filterwarnings("ignore", "Separation")
    with threadpool_limits(1):
        for part in args.parts:
            print(studies[part]().round(3).to_string(), end="\n\n", flush=True)
