"""Slips in the cells of a file are named, with remedies that work. Honest data draw no complaint."""

import io
import re
import unicodedata
import warnings

import numpy as np
import pandas as pd
import pytest
from statsmodels.genmod import families

import sommerpy as sp

N = 120
ROWS = [7, 50, 51]


def notes(data, fixed="y ~ 1", random=None, rcov=None, **options):
    with warnings.catch_warnings(action="ignore", category=sp.ModelWarning):
        return " ".join(sp.MixedModel.from_formula(fixed, data, random, rcov, **options).design.notes)


@pytest.fixture
def rng():
    return np.random.default_rng(11)


@pytest.fixture
def data(rng):
    return pd.DataFrame(
        {
            "y": rng.normal(100, 15, N).round(),
            "dose": np.tile([0, 50, 100, 150], N // 4),
            "age": rng.integers(20, 61, N),
            "x": rng.normal(size=N).round(2),
            "score": rng.integers(1, 10, N),
            "w": rng.integers(1, 4, N),
            "row": np.arange(N) // 10 + 1,
            "col": np.arange(N) % 10 + 1,
            "line": np.tile(["Bl\u00e9 dur", "Golden Rain", "Kar-1"], N // 3),
        }
    )


def slipped(data, name, cell, rows=ROWS):
    """As pandas reads the file with that cell typed into it."""
    typed = data.astype({name: object})
    typed.loc[rows, name] = cell
    return pd.read_csv(io.StringIO(typed.to_csv(index=False)))


@pytest.mark.parametrize("cell", ["#DIV/0!", "lost", "5O", "-", " "])
@pytest.mark.parametrize("name", ["dose", "age", "x"])
def test_stray_text_in_a_covariate(data, name, cell):
    faulty = slipped(data, name, cell)
    said = notes(faulty, f"y ~ {name}")
    assert f"{name!r} holds numbers, but for {cell!r} in 3 rows" in said and "pd.to_numeric" in said
    mended = faulty.assign(**{name: pd.to_numeric(faulty[name], errors="coerce")})
    assert notes(mended, f"y ~ {name}") == f"3 of the 120 rows are left out: {name} is missing in 3."


def test_stray_text_in_a_row_that_is_dropped(data):
    lost = slipped(data, "y", np.nan)
    assert "'dose' holds numbers, but for 'lost'" in notes(slipped(lost, "dose", "lost"), "y ~ dose")
    with pytest.raises(ValueError, match="'row' must hold numbers.*'lost'"):
        notes(slipped(lost, "row", "lost"), rcov="vsm(ar1m(row), ar1m(col))")


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_file_read_with_the_wrong_separator(data, separator):
    unsplit = pd.read_csv(io.StringIO(data.to_csv(sep=separator, index=False)))
    for use in (notes, sp.pedigree):
        with pytest.raises(ValueError, match=re.escape(f"sep={separator!r}")):
            use(unsplit)


def test_stray_text_in_a_random_slope(data):
    assert "'x' holds numbers, but for 'tall'" in notes(slipped(data, "x", "tall"), random="vsm(ism(x), ism(line))")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("y", {}),
        ("age", {"fixed": "y ~ log(age)"}),
        ("age", {"random": "vsm(usm(leg(age)), ism(line))"}),
        ("w", {"weights": "w"}),
        ("w", {"offset": "w"}),
        ("row", {"rcov": "vsm(ar1m(row), ar1m(col))"}),
        ("row", {"random": "vsm(metricm(row, col))"}),
        ("row", {"random": "spl2Dc(row, col)"}),
    ],
)
def test_stray_text_where_only_numbers_will_do(data, name, model):
    with pytest.raises(ValueError, match=f"'{name}' .*numbers.*'7x'"):
        notes(slipped(data, name, "7x"), **model)


def test_columns_that_coercion_would_empty_get_other_advice(data):
    file = data.assign(y=data["y"] + 0.5).to_csv(sep=";", decimal=",")
    with pytest.raises(ValueError, match='decimal=","'):
        notes(pd.read_csv(io.StringIO(file), sep=";"))
    assert not notes(pd.read_csv(io.StringIO(file), sep=";", decimal=","))
    dated = data.assign(day="2024-03-" + (data["row"] + 10).astype(str))
    with pytest.raises(ValueError, match="pd.to_datetime"):
        notes(dated, random="leg(day)")
    assert not notes(dated.assign(day=pd.to_datetime(dated["day"])), random="leg(day)")


@pytest.mark.parametrize(
    "cell",
    [
        "golden rain",
        "Golden  Rain",
        "GoldenRain",
        "Golden Rain.",
        " Kar-1",
        "Kar\u20111",
        "Kar-1\u200b",
        "\ufeffKar-1",
        "Kar-1\0",
        "Kar\0-1",
        "Golden\u00a0Rain",
    ]
    + [unicodedata.normalize("NFD", "Bl\u00e9 dur")],
    ids=ascii,
)
@pytest.mark.parametrize("model", [{"fixed": "y ~ line"}, {"random": "line:col"}, {"rcov": "dsumm(units, line)"}])
def test_levels_that_look_alike(data, cell, model):
    if len(pd.Series([cell, cell + "x"]).unique()) == 1:
        pytest.skip("this release of pandas ends a text at its first NUL")
    faulty = slipped(data, "line", cell)
    said = notes(faulty, **model)
    assert "'line'" in said and ascii(cell) in said and said.isascii()
    assert not notes(faulty.astype({"line": "category"}), **model)


@pytest.mark.parametrize("random", ["overlay(line, male)", "covm(line, male)"])
def test_levels_that_look_alike_across_columns(data, random):
    assert "'Kar-1' and 'KAR-1'" in notes(data.assign(male=data["line"].str.upper()[::-1].array), random=random)


def test_levels_that_differ_by_rounding(data):
    water = np.where(data.index < 60, data["w"] / 10, data["w"] * 0.1)
    assert "0.3, 0.30000000000000004" in notes(data.assign(water=water), random="water")
    assert not notes(data.assign(water=water.round(6)), random="water")


def test_a_near_miss_in_unicode_form_or_scientific_notation(data):
    K = sp.covariance(np.eye(2), labels=["Bl\u00e9", "100000"])
    for ids, shown in [
        (["Ble\u0301", "100000"], r"'Ble\\u0301' and 'Bl\\xe9'"),
        (["Bl\u00e9", "1e+05"], "and '100000'"),
    ]:
        with pytest.raises(ValueError, match=shown):
            notes(data.assign(id=ids * 60), random="vsm(ism(id), Gu=K)", context={"K": K})


@pytest.mark.parametrize("rows", [ROWS, ROWS[:1]])
@pytest.mark.parametrize(
    ("name", "code"),
    [
        *(("y", code) for code in (-9, -99, -999, -99.9, 999, 9999, 0, -1)),
        *(("y", code) for code in (-88, -777, 8888, -32768, 65535, 1e30)),
        *(("dose", code) for code in (-9, 9999)),
        ("age", -9),
        ("age", 999),
        ("x", -9),
        ("x", 99),
        ("score", 99),
    ],
)
def test_a_code_for_a_missing_value(data, name, code, rows):
    for model in ({"fixed": "y ~ dose + age + x + score"}, {"random": "cbind(dose, age, x, score)"}):
        assert f"{name!r} is {code} in {len(rows)} record" in notes(slipped(data, name, code, rows), **model)
    assert "code" not in notes(slipped(data, name, np.nan, rows), **model)


def test_one_code_does_not_hide_another(data):
    said = notes(slipped(slipped(slipped(data, "y", -9), "y", 9999, [0]), "y", 0, [1]))
    assert all(f"'y' is {code} in" in said for code in (-9, 9999, 0))


@pytest.mark.parametrize(("trait", "code"), [("y", 0), ("y", -9), ("score", 99), ("score", -9)])
@pytest.mark.parametrize("model", [{"fixed": "value ~ trait"}, {"fixed": "value ~ 1", "rcov": "dsumm(units, trait)"}])
def test_a_code_within_one_trait(data, trait, code, model):
    data = data.assign(x=10 * data["x"])
    assert not notes(sp.stackTraits(data, ["y", "x", "score"]), **model)
    said = notes(sp.stackTraits(slipped(data, trait, code), ["y", "x", "score"]), **model)
    assert f"is {code} in 3 records" in said and f"where trait is {trait!r}" in said


def test_a_code_as_a_level_or_a_position(data):
    assert "missing values (-9)" in notes(slipped(data, "row", -9), random="row")
    assert "'row' is 999" in notes(slipped(data, "row", 999), random="vsm(ar1m(row))")


@pytest.fixture
def herd(rng):
    return pd.DataFrame({"id": range(201, 321), "sire": rng.integers(1, 9, N), "dam": rng.integers(9, 50, N)}).assign(
        y=rng.normal(size=N)
    )


@pytest.mark.parametrize(
    ("name", "level", "count"),
    [
        ("dam", 0, 40),
        ("dam", 0, 2),
        ("dam", "0", 2),
        ("dam", "UNK", 5),
        ("dam", -1, 5),
        ("dam", 9999, 5),
        ("sire", 0, 70),
    ],
)
def test_an_unknown_parent_as_a_level(herd, name, level, count):
    faulty = herd.astype({name: type(level)})
    faulty.loc[: count - 1, name] = level
    assert f"{name!r} has the level {level!r} in {count} records" in notes(faulty, random=name)
    assert not notes(faulty.replace({name: {level: np.nan}}), random=name, naMethodRandom="include")


def test_the_pedigree_tells_an_unknown_parent_from_a_numbering(herd):
    herd.loc[:4, "sire"] = 0
    herd.loc[:39, "dam"] = 0
    context = {"A": sp.pedigree(herd)}
    assert not notes(herd, random="sire")
    said = notes(herd.assign(pe=herd["dam"]), random="vsm(ism(id), Gu=A) + sire + pe", context=context)
    assert "'sire' has the level 0" in said and "'pe' has the level 0" in said
    with pytest.raises(ValueError, match='not in Gu.*set it to NaN.*naMethodRandom="include"'):
        notes(herd, random="vsm(ism(dam), Gu=A)", context=context)


def parents(text, **options):
    return pd.read_csv(io.StringIO("id,sire,dam\n" + text), **options)


@pytest.mark.parametrize("text", ["200000,0,0\n7,2e+05,0", "2e+05,0,0\n7,0,200000", "7,2.0E+05,0\n8,200000,0"])
def test_one_id_in_two_notations_is_refused(text):
    with pytest.raises(ValueError, match="and '200000' are the same numbers"):
        sp.pedigree(parents(text, dtype=str))
    assert 200000 in sp.pedigree(parents(text)).labels


@pytest.mark.parametrize("dtype", [str, None])
def test_a_long_id_that_a_spreadsheet_rounded(dtype):
    with pytest.warns(sp.ModelWarning, match="cut short"):
        sp.pedigree(parents("276000812345678,0,0\n276000812345679,2.76001E+14,0", dtype=dtype))


def test_empty_rows_and_a_second_header_in_a_pedigree():
    assert sp.pedigree(parents("a,0,0\n,,\nb,a,0\n,,")).labels.tolist() == ["a", "b"]
    file = "Animal,Parents,\nid,sire,dam\na,0,0\nb,a,0"
    with pytest.raises(ValueError, match="header=1"):
        sp.pedigree(pd.read_csv(io.StringIO(file)))
    assert sp.pedigree(pd.read_csv(io.StringIO(file), header=1)).labels.tolist() == ["a", "b"]


def test_ids_that_only_resemble_scientific_notation():
    assert not sp.pedigree(parents("1e+05,0,0\n12E3,1e+05,0\n12000,12E3,4E1", dtype=str)).notes


HONEST = {
    "skewed": lambda rng: (20 * rng.lognormal(0, 1, N)).round(),
    "counts": lambda rng: rng.negative_binomial(1, 0.05, N),
    "rare counts": lambda rng: rng.poisson(0.3, N),
    "many zeros": lambda rng: rng.poisson(30, N) * (rng.random(N) < 0.6),
    "changes": lambda rng: rng.normal(0, 4, N).round(),
    "percentages": lambda rng: (100 * rng.beta(4, 1, N)).round(),
    "proportions": lambda rng: rng.binomial(12, 0.4, N) / 12,
    "doses": lambda rng: rng.choice([0, 33, 66, 99], N),
    "a control": lambda rng: rng.choice([0, 100, 110, 120, 130, 140], N),
    "contrasts": lambda rng: rng.choice([-9, 0, 9], N),
    "signs": lambda rng: rng.choice([-1, 0, 1], N),
}


@pytest.mark.parametrize("draw", HONEST.values(), ids=HONEST)
def test_honest_numbers(data, rng, draw):
    for _ in range(10):
        assert not notes(data.assign(y=draw(rng), x=draw(rng)), "y ~ line + x", "w")


def test_a_zero_among_the_counts_of_a_family_is_real(data):
    assert not notes(slipped(data, "y", 0), family=families.Poisson())


@pytest.mark.parametrize(
    "levels",
    [
        ["AA", "Aa", "aa"],
        ["+", "-"],
        ["Na", "K", "none"],
        ["1 12", "11 2", "1 13"],
        ["0", "50", "100", "control"],
        [*map(str, range(1, 29)), "Pioneer", "Local"],
        [*map(str, range(1, 101)), *["check A", "check B"] * 10],
    ],
)
def test_honest_levels(data, levels):
    data = data.assign(entry=levels * (N // len(levels)))
    assert not notes(data, "y ~ entry") + notes(data, random="entry")


def test_fractional_ids_read_as_text_and_checks_numbered_zero(data):
    assert not notes(data.assign(id=["7.1", "7.10", "7.2"] * 40), random="id")
    assert not notes(data.assign(entry=np.maximum(data.index - 30, 0) * 2), random="entry")


@pytest.mark.parametrize(
    ("name", "fixed", "random"),
    [
        ("oats", "yield ~ variety * nitrogen", "block + block:variety"),
        ("wheat", "yield ~ variety + latitude + longitude", "block + row + column"),
        ("simulated_met", "yield ~ env * C(rep) + protein", "id + env:row"),
    ],
)
def test_the_example_data(name, fixed, random):
    assert not notes(sp.datasets.load(name), fixed, random)
