"""What cannot be saved, and files that cannot be loaded."""

import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import trials
from statsmodels.genmod import families

import sommerpy as sp


@pytest.fixture(scope="module")
def fit():
    return trials.model("vsm(ism(id), Gu=ped)").fit()


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "a.fit")
    return tmp_path / "a.fit"


def rewrite(path, change=lambda document: None, **replaced):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(document := json.loads(members["fit.json"]))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (members | {"fit.json": json.dumps(document)} | replaced).items():
            archive.writestr(name, content)


def entry(document, section, name, value):
    mapping = document["fit"][section]
    mapping["values"][mapping["keys"].index(name)] = value


def test_truncated_and_altered_files(fit, path):
    whole = path.read_bytes()
    for length in (10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="damaged or incomplete"):
            sp.load(path)
    refused = 0
    for place in np.random.default_rng(0).integers(0, len(whole), 60):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            copy = sp.load(path)
        except ValueError:
            refused += 1
        else:  # zip headers have bytes that mean nothing
            assert copy.varcomp.equals(fit.varcomp) and copy.resid.equals(fit.resid)
    assert refused > 30


def test_foreign_files(fit, path):
    arrays = io.BytesIO()
    np.savez(arrays, x=np.ones(3))
    for content in (b"", b"y,x\n1,2\n", pickle.dumps(fit), arrays.getvalue()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a fit saved by sommerpy"):
            sp.load(path)
    with pytest.raises(FileNotFoundError):
        sp.load(path.with_name("absent"))


def test_a_newer_format(path):
    rewrite(path, lambda document: document.update(format=99))
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        sp.load(path)


def test_the_limit_on_inflation(path):
    rewrite(path, **{"0.npy": bytes(2**22)})
    assert path.stat().st_size < 2**20
    with pytest.raises(ValueError, match="inflates to 4.0 MB, and the limit is 1.0 MB"):
        sp.load(path, max_bytes=2**20)


def test_arrays_that_hold_objects_or_misstate_their_size(path):
    objects, huge = io.BytesIO(), io.BytesIO()
    np.save(objects, np.array([{}], dtype=object))
    np.lib.format.write_array_header_1_0(huge, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    for content in (objects, huge):
        rewrite(path, **{"0.npy": content.getvalue()})
        with pytest.raises(ValueError, match="not a plain array"):
            sp.load(path)


@pytest.mark.parametrize(
    "section, name, value, message",
    [
        ("names", "covariance parameters", [[0, "rho"], [1, "sigma2"]], "same covariance parameters"),
        ("arguments", "fixed", "y ~ env + I(x^2)", "same fixed effects"),
        ("arguments", "fixed", "log(y) ~ env + x", "same response"),
        ("context", "ped", {"is": "unheard_of"}, "damaged"),
    ],
)
def test_parts_that_do_not_agree(path, section, name, value, message):
    rewrite(path, lambda document: entry(document, section, name, value))
    with pytest.raises(ValueError, match=message):
        sp.load(path)


@pytest.mark.parametrize(
    "term",
    [
        "I(x.to_csv('made'))",
        "I((x + 1).to_csv('made'))",
        "np.save('made', x)",
        "np.linalg.norm(x)",
        "I(x.agg('to_csv', 0, 'made'))",
        "I(ped.labels.to_series().to_csv('made'))",
        "I(x.__class__(x))",
        "I([x for x in (x,)][0])",
        "I((lambda: x)())",
        'scale(x, center="it\'s")',
        "scale(x, _state=None)",
    ],
)
def test_a_formula_in_a_file_runs_only_listed_functions(path, monkeypatch, term):
    monkeypatch.chdir(path.parent)
    rewrite(path, lambda document: entry(document, "arguments", "fixed", f"y ~ {term}"))
    with pytest.raises(ValueError, match="a saved fit may not"):
        sp.load(path)
    assert os.listdir() == ["a.fit"]


def test_functions_are_passed_again_and_checked(path):
    context = {"bend": np.tanh, "decay": trials.context()["decay"]}
    random = "vsm(ownm(row, fun=decay, par=[0.5]), ism(id))"
    model = sp.MixedModel.from_formula("y ~ bend(x)", trials.trial(), random, context=context)
    (fit := model.fit(covPar=[[1.0, 0.5], 1.0])).save(path)
    assert sp.load(path, context).resid.equals(fit.resid)
    with pytest.raises(ValueError, match="call 'bend', 'decay'"):
        sp.load(path)
    for other in ({"bend": np.sin}, {"decay": lambda par: context["decay"](2 * par)}):
        with pytest.raises(ValueError, match="Pass the same"):
            sp.load(path, context | other)


class Own(families.Gamma):
    pass


@pytest.mark.parametrize(
    "fixed, options, message",
    [
        ("y ~ I(x.cumsum())", {}, "'.cumsum'"),
        ("y ~ I(env.isin(some))", {"context": {"some": {"a", "b"}}}, "cannot be saved: a set"),
        ("y ~ x", {"family": Own()}, "of your own"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(path, fixed, options, message):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        sp.mmes(fixed, data=trials.trial(), **options).save(path)
    assert path.read_bytes() == before


def test_a_failed_write_leaves_the_old_file_and_no_other(fit, path, monkeypatch):
    def full(*args, **options):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match="No space"):
        fit.save(path)
    assert path.read_bytes() == before and os.listdir(path.parent) == ["a.fit"]
