"""Times of crosses and contributions, and gain against truncation: python benchmarks/crossing.py [times|cycles]"""

import sys
import time

import numpy as np
import pandas as pd
from timing import peak_gigabytes, unit

import sommerpy as sp

CYCLES = 10
REPLICATES = 40
BORN = 200  # in each cycle, half of each sex
KEPT = 15  # of each sex, by truncation
HERITABILITY = 0.25


def inbred_lines(count, rng):
    """Mosaics of 20 founders, at 5,000 markers on ten chromosomes of 150 cM."""
    positions = pd.DataFrame(
        {"chromosome": np.repeat(range(1, 11), 500), "position": np.tile(np.arange(500) * 0.3, 10)}
    )
    positions.index = [f"m{k}" for k in range(5000)]
    founders = 2 * rng.integers(2, size=(20, 5000), dtype=np.int8)
    origins = rng.integers(20, size=(count, 50)).repeat(100, axis=1)
    return pd.DataFrame(founders[origins, np.arange(5000)], columns=positions.index).rename("L{}".format), positions


def times():
    seconds = unit()
    print(f"A unit is {seconds:.1f} s")

    def timed(name, job, *arguments):
        start = time.process_time()
        try:
            result = job(*arguments)
        except ValueError as error:
            result = str(error)
        spent = time.process_time() - start
        print(f"{name}: {spent:.1f} s, {spent / seconds:.2f} units", getattr(result, "shape", result), flush=True)
        return result

    rng = np.random.default_rng(0)
    lines, positions = inbred_lines(5000, rng)
    merit = lines @ rng.normal(size=5000) / 70
    trial = pd.DataFrame({"id": lines.index, "y": merit + rng.normal(size=5000)})[:500]
    fit = sp.mmes("y ~ 1", "~ vsm(ism(id), Gu=G)", data=trial, context={"G": sp.A_mat(lines[:500])})
    timed("Crosses of 500 parents", sp.crosses, fit, positions)

    ids = np.arange(10_001, 55_001)
    earlier = (ids - 1) // 5000 * 5000 - 5000
    sires = earlier + 1 + 2 * rng.integers(50, size=len(ids))
    dams = earlier + 2 + 2 * rng.integers(2500, size=len(ids))
    pedigree = sp.pedigree(pd.DataFrame({"id": ids, "sire": sires, "dam": dams}))
    young = pd.Series(pedigree.sample(1, rng)[:, 0], pedigree.labels)[ids[-5000:]]
    cases = {
        "G": (merit, sp.A_mat(lines), 0.01, None, None),
        "pedigree": (young, pedigree, 0.025, young.index.to_series() % 2, 0.02),
    }
    for name, (merit, Gu, limit, sex, upper) in cases.items():
        plan = timed(f"5,000 candidates, {name}", sp.optimal_contributions, merit, Gu, limit, sex, upper)
        timed("  200 matings", plan.matings, 200)
        timed("  an impossible limit", sp.optimal_contributions, merit, Gu, -1, sex, upper)
        timed("  the frontier", plan.frontier)
    print(f"Peak memory {peak_gigabytes():.1f} GB")


def programme(seed, rate=None):
    """Selection on BLUPs in the infinitesimal model: by truncation, or by contributions at this rate of inbreeding.

    Both pair their parents at random. It returns the true gain in genetic deviations, and the rate that came about.
    """
    rng = np.random.default_rng(seed)
    noise = np.sqrt(1 / HERITABILITY - 1)
    born = pd.DataFrame({"id": np.arange(1, BORN + 1), "sire": 0, "dam": 0, "value": rng.normal(size=BORN)})
    herd = None
    for cycle in range(CYCLES + 1):
        born = born.assign(y=born["value"] + noise * rng.normal(size=BORN)).set_axis(born["id"].to_numpy())
        herd = pd.concat([herd, born])
        A = sp.pedigree(herd[["id", "sire", "dam"]])
        among = A.submatrix(born["id"])
        if cycle == CYCLES:
            break
        fit = sp.mmes("y ~ 1", "~ vsm(ism(id), Gu=A)", data=herd, context={"A": A}, covPar=[1, noise**2])
        merit = fit.blups["id"].iloc[:, 0].rename(int)[born["id"]]
        sex = born["id"] % 2
        if rate is None:
            best = [merit[sex == code].nlargest(KEPT).index for code in (0, 1)]
            dams, sires = (np.resize(ids, BORN) for ids in best)
        else:
            # The offspring's own Mendelian sampling adds about 1/(4 BORN) to the coancestry of their parents.
            limit = 1 - (1 - 0.5 / BORN) * (1 - rate) ** (cycle + 1) - 0.25 / BORN
            dams, sires, _ = sp.optimal_contributions(merit, A, limit, sex).matings(BORN).to_numpy(int).T
        sires = rng.permutation(sires)
        selves = pd.Series(np.diag(among), among.index).rename(int)
        mendelian = 1 - (selves[sires].to_numpy() + selves[dams].to_numpy()) / 4
        midparent = (born["value"][sires].to_numpy() + born["value"][dams].to_numpy()) / 2
        value = rng.normal(midparent, np.sqrt(mendelian))
        born = pd.DataFrame({"id": born["id"].to_numpy() + BORN, "sire": sires, "dam": dams, "value": value})
    diversity_left = (1 - among.to_numpy().mean() / 2) / (1 - 0.5 / BORN)
    return born["value"].mean() - herd["value"][:BORN].mean(), 1 - diversity_left ** (1 / CYCLES)


def cycles():
    truncation = np.array([programme(seed) for seed in range(REPLICATES)])
    optimal = np.array([programme(seed, rate) for seed, rate in enumerate(truncation[:, 1])])
    for name, (gain, rate) in {"Truncation": truncation.T, "Contributions": optimal.T}.items():
        print(f"{name}: gain {gain.mean():.2f}, inbreeding {rate.mean():.3%} a cycle")
    lead = pd.Series(optimal[:, 0] - truncation[:, 0])
    print(f"Lead {lead.mean():.2f} ± {lead.sem():.2f}, ahead in {(lead > 0).sum()} of {REPLICATES}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["times", "cycles"]:
        {"times": times, "cycles": cycles}[part]()
