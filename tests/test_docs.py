"""The examples in the README and the manual print what the pages show, and every link leads somewhere."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
WITH_OUTPUT = re.compile(BLOCK.pattern + r"(?:\n\n```text\n(.*?)^```)?", BLOCK.flags)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LINKING = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "data/README.md", ROOT / "vignettes/README.md"]
LINKING += sorted((ROOT / "vignettes").glob("*.ipynb"))


def prose(page):
    """The markdown of a page or a notebook, without its blocks of code."""
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"^```.*?^```", "", text, flags=BLOCK.flags)


def anchors(page):
    """As GitHub makes them from the headings. One that repeats is numbered from its second time."""
    headings = re.findall(r"^#+ +(.*?) *$", prose(page), re.MULTILINE)
    names = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {*names, *(f"{name}-{k}" for name, count in names.items() for k in range(1, count))}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "__docs__"}
    for example in WITH_OUTPUT.finditer(page.read_text("utf-8")):
        block, shown = example.groups()
        exec(compile(block, str(page), "exec"), variables)
        printed = capsys.readouterr().out
        assert shown is None or printed.split() == shown.split()


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"^    (.*pytest.*)$", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text("utf-8")


@pytest.mark.parametrize("page", LINKING, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_lost_file_or_heading_is_a_broken_link(tmp_path):
    (tmp_path / "rules.md").write_text("# What `load` refuses?\n## Limits\n## Limits\n```python\n# comment\n```\n")
    good = ["#here", "rules.md", "rules.md#what-load-refuses", "rules.md#limits-1"]
    bad = ["#limits", "gone.md", "rules.md#comment", "rules.md#limits-2"]
    page = tmp_path / "page.md"
    page.write_text("# Here\n" + " ".join(f"[text]({link})" for link in good + bad))
    assert broken_links(page) == bad
