"""Warning categories, and the phrases that errors share."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice


class ModelWarning(UserWarning):
    """The fit went on, but the data or the model deserve a look."""


class ConvergenceWarning(ModelWarning):
    """The estimates may not be at the maximum."""


def few(offenders: Iterable[object], limit: int = 5) -> str:
    """The first few offenders, quoted if they are text.

    >>> few(["a", 2, "c"], limit=2)
    "'a', 2, ..."
    """
    shown = [repr(str(item)) if isinstance(item, str) else str(item) for item in islice(offenders, limit + 1)]
    return ", ".join(shown[:limit] + ["..."] * (len(shown) > limit))


def suggestion(name: object, choices: Iterable[object]) -> str:
    """A sentence that offers the nearest choice, or nothing.

    >>> suggestion("yeild", ["yield", "env"])
    " Did you mean 'yield'?"
    """
    spelling = {str(choice).lower(): str(choice) for choice in choices}
    nearest = get_close_matches(str(name).lower(), spelling, n=1)
    return f" Did you mean {spelling[nearest[0]]!r}?" if nearest else ""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """
    >>> counted(1, "iteration"), counted(1200, "pass", "passes")
    ('1 iteration', '1,200 passes')
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
