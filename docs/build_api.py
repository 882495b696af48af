"""Writes api.md, beside this file, from the docstrings: python docs/build_api.py"""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from textwrap import dedent, fill
from types import FunctionType, MethodType
from typing import Any

import sommerpy

PACKAGE = Path(sommerpy.__file__).parent
PAGE = Path(__file__).with_name("api.md")

OPENING = """# API reference

`python docs/build_api.py` writes this page from the docstrings. In the examples `np` is NumPy, `pd` is pandas,
and a bare function is one of `sommerpy`'s. What goes inside a formula, such as `vsm` and `fam`, is in
[The model language](model-language.md) and [Covariance structures](structures.md)."""

# Public names, and after them the classes of what they return.
TOPICS = {
    "Fitting": "mmes mmes_control anova load stackTraits spl2Dmats datasets.load ModelWarning ConvergenceWarning",
    "Families": "Ordinal Censored familym",
    "The model and its results": "MixedModel MixedModelResults GeneralisedResults Plots",
    "Results of inference": "Means Prediction Loadings",
    "Relationships": """pedigree A_mat D_mat E_mat H_mat APY covariance precision
        Pedigree Genomic""",
    "Breeding": """fit_many two_stage second_stage factor_selection plot_stability selection_index selection_response
        cross_validate marker_effects gwas crosses optimal_contributions
        Fits TwoStage CrossValidation MarkerEffects Association Contributions""",
    "Genetic evaluation": "check_genotypes trim_pedigree lr_validation GenotypeCheck",
    "Large problems": """grm_matrix kernel_matrix sim_genomic reml_sketch reml_exact
        GenomicData SketchResults""",
    "Linear algebra": """pcg rpchol nystrom nystrom_precond effective_dim trace_est Solution
        LowRank PartialCholesky NystromPreconditioner
        EffectiveDimension TraceEstimate""",
}
# A relationship's other members are what the engines ask of it.
ONLY = {
    "Pedigree": ["group_fractions", "inbreeding", "inverse", "submatrix", "to_frame"],
    "Genomic": ["alleles", "centre", "frequencies", "scale", "submatrix", "to_frame", "toarray"],
}
CALLS = FunctionType | MethodType


def find(path: str) -> Any:
    """A public name, or a class from anywhere in the package, where no two share a name."""
    if path.partition(".")[0] in sommerpy.__all__:
        return attrgetter(path)(sommerpy)
    definition = re.compile(rf"^class {path}\b", re.MULTILINE)
    source = next(file for file in PACKAGE.rglob("*.py") if definition.search(file.read_text("utf-8")))
    module = ".".join(source.relative_to(PACKAGE).with_suffix("").parts)
    return resolve_name(f"sommerpy.{module}:{path}")


def entries() -> dict[str, dict[str, Any]]:
    """By topic, each object under its name."""
    found: dict[str, dict[str, Any]] = {topic: {} for topic in TOPICS}
    for topic, paths in TOPICS.items():
        for path in paths.split():
            value = find(path)
            name = value.__name__ if inspect.isclass(value) else f"sp.{path}"
            found[topic][name] = value
    return found


def members(cls: object, neighbours: Iterable[object]) -> dict[str, Any]:
    """A class's public methods and properties, without those that it inherits from one of its neighbours."""
    if not inspect.isclass(cls):
        return {}
    described = {base for parent in cls.__mro__[1:] if parent in neighbours for base in parent.__mro__}
    owners = [base for base in cls.__mro__ if base.__module__.startswith("sommerpy") and base not in described]
    names = ONLY.get(cls.__name__) or {name for base in owners for name in vars(base) if not name.startswith("_")}
    found = {f"{cls.__name__}.{name}": getattr(cls, name, None) for name in sorted(names, key=str.lower)}
    return {name: value for name, value in found.items() if isinstance(value, CALLS | property | cached_property)}


def call(name: str, function: Callable[..., object]) -> str:
    """The signature, without annotations: the docstring gives the types in words."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = name + str(inspect.Signature([p for p in parameters if p.name != "self"]))
    return fenced(fill(text, 110, subsequent_indent="    "))


def fenced(code: str) -> str:
    return f"```text\n{code}\n```"


def prose(text: str) -> str:
    """Text whose stars and brackets stay as they are. Indented formulas and inline code need no escape."""
    parts = re.split(r"(``.*?``|`.*?`|(?<=\n\n)(?: {4}.*\n?)+)", text, flags=re.MULTILINE)
    return "".join(part if k % 2 else re.sub(r"([*<])", r"\\\1", part) for k, part in enumerate(parts))


def bullets(body: str) -> str:
    """numpydoc's ``name : type``, with an indented description, as a list."""
    items = []
    for head, description in re.findall(r"^(\S.*)\n?((?:(?: .*)?\n|(?: .*))*)", body, re.MULTILINE):
        name, _, kind = head.partition(" : ")
        item = f"- `{name}`"
        if kind:
            item += f" ({kind})"
        description = dedent(description).strip()
        if description:
            item += ":\n" if description.startswith("- ") else ": "
        indented = prose(item + description).replace("\n", "\n  ")
        items.append(indented.replace("\n  \n", "\n\n"))
    return "\n".join(items)


STYLES = {"Examples": fenced, "Parameters": bullets, "Attributes": bullets, "Returns": bullets, "Raises": bullets}


def markdown(docstring: str) -> Iterator[str]:
    opening, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.MULTILINE)
    opening, prompt, example = opening.partition(">>>")
    yield prose(opening.strip())
    if prompt:
        yield fenced(prompt + example.rstrip())
    for heading, body in zip(sections[::2], map(str.strip, sections[1::2])):
        yield f"**{heading}**"
        yield STYLES.get(heading, prose)(body)


def describe(name: str, value: object, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if isinstance(value, CALLS):
        yield call(name, value)
    yield from markdown(inspect.getdoc(value) or "")


def page() -> str:
    contents = ["| Topic | Names |", "|---|---|"]
    blocks = []
    for topic, objects in entries().items():
        links = (f"[`{name}`](#{name.lower().replace('.', '')})" for name in objects)
        contents.append(f"| {topic} | {', '.join(links)} |")
        blocks.append(f"## {topic}")
        for name, value in objects.items():
            blocks += describe(name, value, 3)
            for member in members(value, objects.values()).items():
                blocks += describe(*member, 4)
    return "\n\n".join([OPENING, "\n".join(contents), *blocks]) + "\n"


if __name__ == "__main__":
    sys.path.insert(0, str(PAGE.resolve().parents[1]))  # describe this checkout, whatever is installed
    PAGE.write_text(page(), "utf-8", newline="\n")
