"""Simulated genotypes and traits."""

import numpy as np
import pytest

from sommerpy.relationship.simulate import sim_genomic


def test_simulation_has_the_stated_variances_and_structure():
    data = sim_genomic(n=1500, p=300, h2=0.0, pops=3, fst=0.1)
    p = data.M.mean(axis=0) / 2
    Z = data.M - 2 * p
    np.testing.assert_allclose(data.G, Z @ Z.T / (2 * p @ (1 - p)), atol=1e-12)
    assert np.bincount(data.pop).tolist() == [500] * 3
    assert (data.y.mean(), data.y.var()) == pytest.approx((10, 1), abs=0.12)  # three standard errors
    values = np.linalg.eigvalsh(data.G)[::-1]
    assert values[1] > 4 * values[2]


def test_a_heritability_above_one_is_refused():
    with pytest.raises(ValueError, match="h2 must"):
        sim_genomic(h2=2)
