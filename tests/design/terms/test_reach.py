"""A record may lack the variables of a term that does not reach it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sommerpy as sp
from sommerpy.inference.field import fields

pytestmark = pytest.mark.filterwarnings("error::sommerpy.ModelWarning")
FIELDS = "dsumm(vsm(ar1m(row), ar1m(col)), by=site, levels=c('A', 'B'))"


@pytest.fixture
def mapped():
    rng = np.random.default_rng(6)
    frame = pd.MultiIndex.from_product([list("ABC"), range(6), range(5)], names=["site", "row", "col"])
    return frame.to_frame(index=False).assign(id=rng.permutation(90) % 15, y=rng.normal(size=90))


@pytest.fixture
def unmapped(mapped):
    return mapped.assign(**{name: mapped[name].where(mapped["site"] != "C") for name in ("row", "col")})


def at_start(data, random, rcov, **options):
    model = sp.MixedModel.from_formula("y ~ site", data, random, rcov, **options)
    return model.fit(covPar=model.vcParams.assign(value=model.vcParams["start"]))


@pytest.mark.parametrize(
    ("random", "rcov"),
    [
        ("id", FIELDS),
        ("id + vsm(atm(site, 'A'), ism(row))", FIELDS),
        ("id + vsm(atm(site, c('A', 'B')), ar1m(row), ar1m(col))", None),
        ("id + vsm(atm(site, 'B'), metricm(row, col))", None),
        ("vsm(atm(site, 'B'), dsm(leg(row, 1)), ism(id))", None),
        ("id + strm(vsm(atm(site, 'A'), ism(row)), vsm(atm(site, 'A'), ism(col)))", None),
        ("id + spl2Dc(row, col, at_var=site, at_levels=c('A', 'B'), nsegments=2)", None),
    ],
)
def test_a_trial_without_a_map_is_fitted_and_predicted_as_if_it_had_one(mapped, unmapped, random, rcov):
    found, expected = (at_start(data, random, rcov) for data in (unmapped, mapped))
    assert found.nobs == 90 and found.llf == pytest.approx(expected.llf)
    assert_allclose(found.predict(unmapped), expected.fittedvalues)
    assert_allclose(found.means("id").table["estimate"], expected.means("id").table["estimate"])


@pytest.mark.parametrize(
    ("fixed", "random", "options"),
    [("y ~ I(row)", "id", {}), ("y ~ 1", "row", {}), ("y ~ 1", "id", {"naMethodR": "complete"})],
)
def test_rows_still_go_where_something_needs_the_value(unmapped, fixed, random, options):
    with pytest.warns(sp.ModelWarning, match="row is missing in 30"):
        assert sp.MixedModel.from_formula(fixed, unmapped, random, FIELDS, **options).design.used.sum() == 60


def test_the_fields_leave_out_a_trial_without_a_map(unmapped):
    data = unmapped[::-1]
    found = fields(at_start(data, "id", FIELDS).design, None, None, None, None)
    assert {field.label: set(data["site"].iloc[field.records]) for field in found} == {"A": {"A"}, "B": {"B"}}


def test_a_gap_within_a_listed_section(unmapped):
    assert at_start(unmapped, "id", FIELDS, naMethodR="fail").nobs == 90
    unmapped.loc[3, "row"] = np.nan
    with pytest.warns(sp.ModelWarning, match="1 of the 90 rows"):
        assert at_start(unmapped, "id", FIELDS).nobs == 89


@pytest.mark.parametrize("term", ["units", "vsm(ar1m(row), ar1m(col))"])
@pytest.mark.parametrize(("rows", "lone"), [(slice(0, 61), "C"), (slice(29, 90), "A")])
def test_a_section_of_one_record_is_named_and_changes_nothing(mapped, term, rows, lone):
    data, rcov = mapped[rows], f"dsumm({term}, by=site)"
    with pytest.warns(sp.ModelWarning, match=f"in section '{lone}', so it is not estimated"):
        fit = sp.mmes("y ~ site", "id", rcov, data)
    assert (fit.varcomp["status"] == "unestimable").sum() == 1
    assert fit.llf == pytest.approx(sp.mmes("y ~ site", "id", rcov, data[data["site"] != lone]).llf, abs=1e-4)


def test_a_section_of_one_column_has_no_correlation_across_columns(mapped):
    data = mapped[(mapped["site"] != "C") | (mapped["col"] == 0)]
    names = sp.MixedModel.from_formula("y ~ 1", data, rcov="dsumm(vsm(ar1m(row), ar1m(col)), site)").vcParams[
        "parameter"
    ]
    assert names.str.startswith("rho").sum() == 5
