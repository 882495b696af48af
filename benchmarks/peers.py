"""Time sommerpy beside other programs on the same data, in one run, and check that the variances agree.

    python benchmarks/peers.py

Needs glimix-core, and an Rscript with lme4 and rrBLUP on the PATH. Prints a table and draws docs/peers.png. Every
program gets one thread, its data in memory, and G already formed.
"""

import os
import subprocess
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
import workloads
from glimix_core.lmm import LMM
from numpy_sugar.linalg import economic_qs
from threadpoolctl import threadpool_limits

import sommerpy as sp

HERE = Path(__file__).parent
ONE_THREAD = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def slopes(records):
    """Ten days for each subject, with correlated intercepts and slopes."""
    rng, (subject, day) = np.random.default_rng(1), np.divmod(np.arange(records), 10)
    lines = rng.normal(size=(subject.max() + 1, 2)) @ [[2.0, 0.2], [0.0, 0.5]]
    y = 10 + day + lines[subject, 0] + lines[subject, 1] * day + rng.normal(size=records)
    data = pd.DataFrame({"id": workloads.labels("s", subject), "day": day.astype(float), "y": y})
    return workloads.Workload(data, "y ~ day", "~ vsm(usm(cbind(1, day)), ism(id))")


def with_sommerpy(work, G):
    context = {} if G is None else {"K": sp.covariance(G)}
    fit = sp.mmes(work.fixed, work.random, data=work.data, context=context)
    return np.concatenate([np.diag(fit.covariance(term)) for term in [*fit.blups, -1]])


def with_glimix(work, G):
    model = LMM(work.data["y"].to_numpy(), np.ones((len(G), 1)), economic_qs(G.to_numpy()), restricted=True)
    model.fit(verbose=False)
    return [model.v0, model.v1]


def with_statsmodels(work, G):
    fit = smf.mixedlm(work.fixed, work.data, groups="id", re_formula="~ day").fit()
    return [*np.diag(fit.cov_re), fit.scale]


IN_PYTHON = {"sommerpy": with_sommerpy, "glimix-core": with_glimix, "statsmodels": with_statsmodels}
JOBS = {
    "gblup": (lambda n: workloads.make("gblup", 1, n / 4000), (500, 1000, 2000, 4000), ["glimix-core", "rrBLUP"]),
    "crossed": (lambda n: workloads.make("crossed", 1, n / 200_000), (15_000, 25_000, 40_000), ["lme4"]),
    "slopes": (slopes, (200, 2000, 20_000), ["lme4", "statsmodels"]),
}


def run(program, job, work, G):
    """The seconds and the variances, smallest first."""
    if program in IN_PYTHON:
        began = time.perf_counter()
        variances = IN_PYTHON[program](work, G)
        return time.perf_counter() - began, np.sort(variances)
    with tempfile.TemporaryDirectory() as folder:
        work.data.to_csv(Path(folder, "data.csv"), index=False)
        if G is not None:
            G.to_numpy().tofile(Path(folder, "G.bin"))
        command = ["Rscript", HERE / "peers.R", program, job, folder]
        printed = subprocess.run(command, env=ONE_THREAD, capture_output=True, text=True, check=True).stdout
    seconds, *variances = map(float, printed.split())
    return seconds, np.sort(variances)


def measure(job):
    make, sizes, peers = JOBS[job]
    for records in sizes:
        work = make(records)
        G = None if work.markers is None else sp.A_mat(work.markers).to_frame()
        results = {program: run(program, job, work, G) for program in ["sommerpy", *peers]}
        for program, (seconds, variances) in results.items():
            gap = np.abs(variances / results["sommerpy"][1] - 1).max()
            print(f"{job:8} {records:6} {program:12} {seconds:8.2f} s, variances within {gap:.1e}", flush=True)
            yield {"job": job, "records": records, "program": program, "seconds": seconds, "gap": gap}


def draw(table):
    figure, axes = plt.subplots(1, len(JOBS), figsize=(10, 3.2), sharey=True, layout="constrained")
    colours = dict(zip(table["program"].unique(), plt.color_sequences["tab10"]))
    for axis, (job, rows) in zip(axes, table.groupby("job", sort=False)):
        for program, line in rows.groupby("program", sort=False):
            axis.loglog(line["records"], line["seconds"], "o-", label=program, color=colours[program])
        axis.set(title=job, xlabel="records")
        axis.set_xticks(JOBS[job][1], [f"{size:,}" for size in JOBS[job][1]])
        axis.set_xticks([], minor=True)
        axis.legend(frameon=False)
    axes[0].set_ylabel("seconds")
    figure.savefig(HERE.parent / "docs" / "peers.png", dpi=90)


if __name__ == "__main__":
    print({name: version(name) for name in ("numpy", "scipy", "glimix-core", "statsmodels")})
    with threadpool_limits(1):
        with_sommerpy(workloads.make("crossed", 1, 0.1), None)  # loads the compiled kernels
        results = pd.DataFrame(row for job in JOBS for row in measure(job))
    draw(results)
    if (results["gap"] > 0.02).any():
        raise SystemExit("Some variances differ by more than 2%.")
