"""Cross-validation and GWAS beside the fit that they follow, and the memory of a single-step evaluation.

    python benchmarks/breeding.py genomic | single-step [--scale 1]

Times are CPU seconds on one thread. A unit is the time of a product of two 4000 × 4000 matrices.
"""

import argparse
import time

import numpy as np
import pandas as pd
import workloads
from threadpoolctl import threadpool_limits
from timing import peak_gigabytes, unit

import sommerpy as sp


def timed(label: str, seconds_per_unit: float, job):
    began = time.process_time()
    result = job()
    seconds = time.process_time() - began
    print(f"  {label}: {seconds:.1f} s = {seconds / seconds_per_unit:.2f} units", flush=True)
    return result


def genomic(scale: float, seconds: float) -> None:
    work = workloads.make("gblup", scale=scale)
    context = {"K": sp.covariance(sp.A_mat(work.markers).to_frame())}
    print("{:,} lines, {:,} markers".format(*work.markers.shape))
    fit = timed("fit", seconds, lambda: sp.mmes(work.fixed, work.random, work.rcov, work.data, context=context))
    single = timed("leave-one-out", seconds, lambda: sp.cross_validate(fit))
    tenfold = timed("ten-fold", seconds, lambda: sp.cross_validate(fit, 10))
    scan = timed("GWAS", seconds, lambda: sp.gwas(fit, work.markers))
    print(f"  accuracies {single.accuracy:.3f} and {tenfold.accuracy:.3f}, inflation {scan.inflation:.3f}")


def drop_genes(pedigree: pd.DataFrame, genotyped: pd.Series, markers: int = 5_000, width: int = 250) -> pd.DataFrame:
    """Dosages of unlinked markers, passed down the ten generations of the pedigree some at a time."""
    rng, ids = np.random.default_rng(2), pd.Index(pedigree["id"])
    parents = [ids.get_indexer(pedigree[role]) for role in ("sire", "dam")]
    founders, *cohorts = np.array_split(np.arange(len(ids)), 10)
    parts = []
    for _ in range(markers // width):
        dosage = np.zeros((len(ids), width), np.int8)
        dosage[founders] = rng.binomial(2, rng.uniform(0.1, 0.9, width), (len(founders), width))
        for born in cohorts:
            for parent in parents:
                dosage[born] += (dosage[parent[born]] + rng.integers(2, size=(len(born), width), dtype=np.int8)) // 2
        parts.append(dosage[ids.get_indexer(genotyped)])
    return pd.DataFrame(np.hstack(parts), genotyped)


def single_step(scale: float, seconds: float) -> None:
    work = workloads.make("animal", scale=scale)
    young = work.pedigree["id"][-len(work.pedigree) * 3 // 10 :]
    markers = drop_genes(work.pedigree, young.sample(round(3_000 * scale), random_state=1))
    print(f"{len(work.pedigree):,} animals, {len(markers):,} genotyped at {markers.shape[1]:,} markers")
    H = timed("H_mat", seconds, lambda: sp.H_mat(sp.pedigree(work.pedigree), sp.A_mat(markers)))
    fit = timed("fit", seconds, lambda: sp.mmes(work.fixed, work.random, work.rcov, work.data, context={"K": H}))
    print(f"  converged {fit.converged}, variances {fit.varcomp['estimate'].round(3).tolist()}")


if __name__ == "__main__":
    jobs = {"genomic": genomic, "single-step": single_step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--scale", type=float, default=1.0)
    args = parser.parse_args()
    with threadpool_limits(1):
        jobs[args.job](args.scale, unit())
    print(f"  peak memory {peak_gigabytes():.2f} GB")
