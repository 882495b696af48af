"""Writes the three tables of the inbred programme beside this file: python data/simulate_inbreds.py"""

from pathlib import Path

import numpy as np
import pandas as pd
from simulate import CHROMOSOMES, LOCI_PER_CHROMOSOME, ar1_root, gamete

LOCI = CHROMOSOMES * LOCI_PER_CHROMOSOME
MARKERS = np.arange(1, LOCI, 3)
PARENTS, FAMILIES, LINES_PER_FAMILY = 12, 8, 6  # a cohort is sown beside its possible parents
YEARS = (2023, 2024, 2025)
ROWS, COLUMNS = 12, 10  # of each field; a replicate is six rows

LOCATIONS = pd.DataFrame(
    {"mean": [7.5, 6.8, 5.6], "general": [0.7, 0.65, 0.55], "drought": [-0.25, 0.0, 0.3], "trend_sd": [0.0, 0.4, 0.5]},
    index=["Coast", "Plain", "Ridge"],
)
ERROR_SD = 0.3
POOR_TRIAL, POOR_ERROR_SD = "Coast24", 1.2
SLIP = "trial == 'Plain25' and row == 4 and column == 7"  # its yield is written 3 too high


def doubled_haploids(rng, parents, prefix):
    """Families from random pairs of the parents. An inbred line is one haplotype."""
    pairs = [rng.choice(parents.to_numpy(), 2, replace=False) for _ in range(FAMILIES)]
    lines = [gamete(rng, pair) for pair in pairs for _ in range(LINES_PER_FAMILY)]
    return pd.DataFrame(lines, index=[f"{prefix}{k + 1:02d}" for k in range(len(lines))])


def field(rng, scores, year, location):
    """The plots of one trial, from the lines' scores for general yield, drought and protein."""
    site = LOCATIONS.loc[location]
    trial = f"{location}{year % 100}"
    row, column = np.divmod(np.arange(ROWS * COLUMNS), COLUMNS)
    rep = row // (ROWS // 2)
    line = np.r_[rng.permutation(len(scores)), rng.permutation(len(scores))]

    genetic = scores[["general", "drought"]] @ site[["general", "drought"]] + rng.normal(0, 0.15, len(scores))
    protein = 0.5 * (-0.3 * scores["general"] + np.sqrt(0.91) * scores["protein"]) + rng.normal(0, 0.12, len(scores))
    mean = site["mean"] + rng.normal(0, 0.5)
    trend = (ar1_root(ROWS, 0.85) @ rng.standard_normal((ROWS, COLUMNS)) @ ar1_root(COLUMNS, 0.7).T).ravel()
    error = rng.normal(0, POOR_ERROR_SD if trial == POOR_TRIAL else ERROR_SD, len(row))
    environment = rng.normal(0, 0.2, 2)[rep] + site["trend_sd"] * trend + error
    return pd.DataFrame(
        {
            "trial": trial,
            "year": year,
            "location": location,
            "rep": np.array(["R1", "R2"])[rep],
            "row": row + 1,
            "column": column + 1,
            "line": scores.index[line],
            "yield": mean + genetic.to_numpy()[line] + environment,
            "protein": 15 - 0.5 * mean + protein.to_numpy()[line] - 0.2 * environment + rng.normal(0, 0.3, len(row)),
        }
    )


def programme(rng):
    """The plots, and the haplotypes of all four cohorts."""
    frequency = rng.uniform(0.2, 0.8, LOCI)
    effects = rng.standard_normal((LOCI, 3)) / np.sqrt(frequency @ (1 - frequency))
    effects = pd.DataFrame(effects, columns=["general", "drought", "protein"])
    founders = pd.DataFrame(rng.random((PARENTS, LOCI)) < frequency, index=[f"P{k + 1:02d}" for k in range(PARENTS)])

    sown = pd.concat([doubled_haploids(rng, founders, "A"), founders])
    genomes = [sown]
    plots = []
    for year, prefix in zip(YEARS, "BCD", strict=True):
        scores = (sown - frequency) @ effects
        season = pd.concat([field(rng, scores, year, location) for location in LOCATIONS.index])
        plots.append(season)
        means = season.groupby("line")[["yield", "protein"]].mean()
        best = sown.loc[(means["yield"] + 0.5 * means["protein"]).nlargest(PARENTS).index]
        genomes.append(doubled_haploids(rng, best, prefix))
        sown = pd.concat([genomes[-1], best])
    return pd.concat(plots, ignore_index=True), pd.concat(genomes).sort_index()


if __name__ == "__main__":
    folder = Path(__file__).parent
    plots, genomes = programme(np.random.default_rng(1))
    plots.loc[plots.eval(SLIP), "yield"] += 3
    plots.round(2).to_csv(folder / "inbred_plots.csv", index=False)

    names = pd.Index([f"m{k + 1:03d}" for k in range(len(MARKERS))], name="marker")
    (2 * genomes[MARKERS]).set_axis(names, axis=1).to_csv(folder / "inbred_markers.csv", index_label="line")

    chromosome, locus = np.divmod(MARKERS, LOCI_PER_CHROMOSOME)
    spacing = -50 * np.log(1 - 2 / LOCI_PER_CHROMOSOME)  # Haldane's cM for the crossovers of `gamete`
    positions = pd.DataFrame({"chromosome": chromosome + 1, "position": spacing * locus}, index=names)
    positions.round(1).to_csv(folder / "inbred_map.csv")
