"""The examples in the README and the manual run, page by page, and print what the pages show."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
WITH_OUTPUT = re.compile(BLOCK.pattern + r"(?:\n\n```text\n(.*?)^```)?", BLOCK.flags)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "__docs__"}
    for block, shown in WITH_OUTPUT.findall(page.read_text("utf-8")):
        exec(compile(block, str(page), "exec"), variables)
        printed = capsys.readouterr().out
        assert not shown or printed.split() == shown.split()


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"^    (.*pytest.*)$", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []
