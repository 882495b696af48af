"""The API reference is current, and describes every public name."""

import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import sommerpy as sp

api = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs" / "build_api.py")))


def documented():
    for objects in api.entries().values():
        for name, value in objects.items():
            yield name, value
            yield from api.members(value, objects.values()).items()


def test_the_page_is_current():
    is_current = api.PAGE.read_text("utf-8") == api.page()
    assert is_current, "Run python docs/build_api.py"


def test_every_public_name_is_on_the_page():
    public = {name: value for name, value in vars(sp).items() if name[0] != "_" and not inspect.ismodule(value)}
    on_page = [value for _, value in documented()]
    assert [name for name, value in public.items() if value not in on_page] == []


def test_every_name_has_a_docstring():
    def is_missing(value):
        if inspect.isclass(value):  # a dataclass or a named tuple without one is given its signature
            return not value.__doc__ or value.__doc__.startswith(f"{value.__name__}(")
        return not inspect.getdoc(value)

    assert [name for name, value in documented() if is_missing(value)] == []


def test_docstrings_become_markdown_that_is_not_run():
    docstring = (
        "a * b, `c * d`.\n\nParameters\n----------\nx : int\n    One,\n    two.\ny\n\nExamples\n--------\n>>> 1\n1"
    )
    assert list(api.markdown(docstring)) == [
        r"a \* b, `c * d`.",
        "**Parameters**",
        "- `x` (int): One,\n  two.\n- `y`",
        "**Examples**",
        "```text\n>>> 1\n1\n```",
    ]
    assert "```python" not in api.page()
