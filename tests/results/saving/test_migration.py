"""How the random formula of an earlier format is written today. `x` and `z` hold fractions."""

import pandas as pd
import pytest

from sommerpy.results.saving.format2 import migrated

DATA = pd.DataFrame({"x": [0.5, 1], "z": [0.5, 1], "my x": [0.5, 1], "id": [1.0, 2.0]})


def written(random, fixed="y ~ 1", rcov=None):
    arguments = {"fixed": fixed, "random": random, "rcov": rcov, "naMethodRandom": "include", "naMethodR": "omit"}
    return migrated({"arguments": arguments, "data": DATA, "context": {}})["arguments"]["random"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("id + `my x`", 'id + vsm(ism(cbind(`my x`)), name="`my x`")'),
        ("(x:id):z", 'vsm(ism(cbind(x):id:cbind(z)), name="(x:id):z")'),
        ("vsm(dsm(x=x), ism(id), name='s', sigma2=z)", 'vsm(dsm(x=cbind(x)), ism(id), sigma2=z, name="s")'),
        ('strm("a b"=id, c=x:id)', r'strm("a b"=id, c=cbind(x):id, name="strm(\"a b\"=id, c=x:id)")'),
        ("covm(ran2=x:id, id)", 'covm(id, ran2=cbind(x):id, name="covm(ran2=x:id, id)")'),
    ],
)
def test_a_slope_is_spelt_out_under_its_old_label(old, new):
    assert written(old) == f"~ {new}"


def test_what_still_means_the_same_is_left_alone():
    random = "vsm(ism(x), ism(id)) + C(z) + vsm(usm(leg(x)), ism(id)) + vsm(metricm(x, z)) + cbind(1, x:z)"
    assert written(random) == random


@pytest.mark.parametrize("others", [{"fixed": "y ~ C(x)"}, {"rcov": "dsumm(units, x)"}])
def test_a_shaping_slope_that_is_a_factor_elsewhere(others):
    assert "ism(cbind(x))" in written("vsm(ism(x), ism(id))", **others)
