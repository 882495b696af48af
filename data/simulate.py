"""Writes the three simulated tables beside this file: python data/simulate.py"""

from pathlib import Path

import numpy as np
import pandas as pd

FOUNDERS, CYCLES, LINES_PER_CYCLE, FAMILIES_PER_CYCLE = 20, 3, 50, 10
CHROMOSOMES, LOCI_PER_CHROMOSOME = 10, 60  # one Morgan each; every second locus is a marker
ROWS, COLUMNS = 20, 10  # of each field; a replicate is ten rows
UNTESTED = 20

MEANS = np.array([6.0, 7.2, 5.1, 8.0, 6.6, 4.5])
LOADINGS = np.array([[0.60, 0.30], [0.70, 0.20], [0.45, 0.05], [0.75, -0.10], [0.55, -0.30], [0.35, -0.35]])
SPECIFIC_SD = np.array([0.25, 0.30, 0.20, 0.35, 0.25, 0.20])
ERROR_SD = np.array([0.45, 0.55, 0.40, 0.65, 0.50, 0.35])


def gamete(rng, haplotypes):
    crossovers = rng.random((CHROMOSOMES, LOCI_PER_CHROMOSOME)) < 1 / LOCI_PER_CHROMOSOME
    crossovers[:, 0] = rng.random(CHROMOSOMES) < 0.5
    return np.where(crossovers.cumsum(axis=1).ravel() % 2, *haplotypes)


def breed(rng):
    """The pedigree, and the dosages of everyone but the founders."""
    frequency = rng.uniform(0.15, 0.85, CHROMOSOMES * LOCI_PER_CHROMOSOME)
    genomes = {f"P{k + 1:02d}": rng.random((2, len(frequency))) < frequency for k in range(FOUNDERS)}
    rows = [(name, None, None) for name in genomes]
    for _ in range(CYCLES):
        parents = list(genomes)[-LINES_PER_CYCLE:]
        for _ in range(FAMILIES_PER_CYCLE):
            sire, dam = rng.choice(parents, 2, replace=False)
            for _ in range(LINES_PER_CYCLE // FAMILIES_PER_CYCLE):
                name = f"L{len(genomes) - FOUNDERS + 1:03d}"
                genomes[name] = np.array([gamete(rng, genomes[sire]), gamete(rng, genomes[dam])])
                rows.append((name, sire, dam))
    dosages = pd.DataFrame({name: genome.sum(axis=0) for name, genome in genomes.items()}).T
    return pd.DataFrame(rows, columns=["id", "sire", "dam"]), dosages.iloc[FOUNDERS:].rename_axis("id")


def ar1_root(size, correlation):
    return np.linalg.cholesky(correlation ** np.abs(np.subtract.outer(np.arange(size), np.arange(size))))


def trials(rng, dosages):
    p = dosages.to_numpy().mean(axis=0) / 2
    Z = (dosages.to_numpy() - 2 * p) / np.sqrt(2 * p @ (1 - p))
    scores, specific, own = np.split(Z @ rng.standard_normal((len(p), 9)), [2, 8], axis=1)
    genetic = scores @ LOADINGS.T + specific * SPECIFIC_SD
    protein = 0.6 * (-0.5 * scores[:, 0] + np.sqrt(0.75) * own[:, 0])
    row, column = np.divmod(np.arange(ROWS * COLUMNS), COLUMNS)
    rep = row // (ROWS // 2)
    for env, mean in enumerate(MEANS):
        sown = rng.choice(len(dosages) - UNTESTED, len(row) // 2, replace=False)
        line = np.r_[rng.permutation(sown), rng.permutation(sown)]
        trend = (ar1_root(ROWS, 0.6) @ rng.standard_normal((ROWS, COLUMNS)) @ ar1_root(COLUMNS, 0.3).T).ravel()
        noise = 0.4 * (-0.3 * trend + np.sqrt(0.91) * rng.standard_normal(len(row)))
        yield pd.DataFrame(
            {
                "env": f"E{env + 1}",
                "rep": np.array(["R1", "R2"])[rep],
                "row": row + 1,
                "column": column + 1,
                "id": dosages.index[line],
                "yield": mean + rng.normal(0, 0.2, 2)[rep] + genetic[line, env] + ERROR_SD[env] * trend,
                "protein": 15 - 0.5 * mean + protein[line] + noise,
            }
        )


if __name__ == "__main__":
    folder, rng = Path(__file__).parent, np.random.default_rng(1)
    pedigree, dosages = breed(rng)
    markers = dosages.iloc[:, ::2]
    pedigree.to_csv(folder / "simulated_pedigree.csv", index=False)
    markers.set_axis([f"m{k + 1:03d}" for k in range(markers.shape[1])], axis=1).to_csv(
        folder / "simulated_markers.csv"
    )
    pd.concat(trials(rng, dosages)).round(2).to_csv(folder / "simulated_met.csv", index=False)
