import numpy as np
import pandas as pd
import pytest

import sommerpy as sp
from sommerpy.engines import direct


@pytest.mark.parametrize("h2", [0.15, 0.85])
def test_the_krylov_start_is_within_a_standard_error_of_the_maximum(h2, monkeypatch):
    monkeypatch.setattr(direct, "KRYLOV_RECORDS", 0)
    simulated = sp.sim_genomic(500, 600, h2, pops=3)
    ids = [f"g{i}" for i in range(500)]
    K = sp.covariance(1e3 * simulated.G, labels=ids)
    data = pd.DataFrame({"id": ids, "y": 1e-4 * simulated.y})
    fit = sp.mmes("y ~ 1", "vsm(ism(id), Gu=K)", data=data, context={"K": K}, control={"formulation": "direct"})
    start = fit.estimate.history[0]["theta"]
    assert np.all(np.abs(start - fit.varcomp["estimate"]) < fit.varcomp["std_error"])
