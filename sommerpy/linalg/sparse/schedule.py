"""The order of a factor's arithmetic, in rounds of tasks that can run side by side.

The rows of a panel, the *source*, fall into runs that are columns of one panel, the *target*. Each run is one *strip*
of work. The first, whose target is the source itself, finishes the panel. The factor flows from sources to targets,
and the inverse flows back.

The elimination tree is cut into *branches* of limited cost. A branch has a higher *stage* than those below it, and
is finished in the round of that number. What it sends to other branches goes in the next round. All that a branch
receives in a round is one task's, so no two tasks write to one panel. Nothing here depends on the number of threads.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.linalg.sparse.blas import kernel
from sommerpy.linalg.sparse.symbolic import Panels

# Costs are in flops of a dense product.
MOVE_COST = 50.0  # of gathering or scattering one entry
STRIP_COST = 1e4
LEAST_TASK = 3e7  # that repays handing it to a thread
MOST_TASK = 1e10  # between returns to Python, where an interrupt is noticed
TASKS = 100  # in a sweep, between those limits


class Strips(NamedTuple):
    """Strip k begins at the row `lead[k]` of its source, and `span[k]` rows are columns of its target."""

    source: Array
    target: Array
    lead: Array
    span: Array

    def take(self, which: Array | slice) -> "Strips":
        return Strips(*(field[which] for field in self))


Rounds = list[list[Strips]]


class Schedule(NamedTuple):
    upward: Rounds  # for the factor
    downward: Rounds  # for the inverse


def schedule(panels: Panels) -> Schedule:
    height = panels.bottom - panels.top
    strips = _strips(panels, height)
    source, target, lead, span = strips
    costs = STRIP_COST + (height[source] - lead) * (span * (2.0 * np.diff(panels.first)[source] + MOVE_COST))
    grain = float(np.clip(costs.sum() / TASKS, LEAST_TASK, MOST_TASK))

    parent = np.arange(len(height))  # a root is its own
    second = np.flatnonzero((lead[:-1] == 0) & (lead[1:] > 0)) + 1
    parent[source[second]] = target[second]
    stage = np.zeros_like(parent)
    branch = np.arange(len(parent))
    _cut_tree(parent, np.bincount(source, costs), grain, np.zeros(len(parent)), stage, branch)

    up = np.minimum(stage[source] + 1, stage[target])
    down = np.maximum(stage[target] - 1, stage[source])
    return Schedule(
        upward=_rounds(strips, costs / grain, up, branch[target], direction=1),
        downward=_rounds(strips, costs / grain, down, branch[source], direction=-1),
    )


def _strips(panels: Panels, height: Array) -> Strips:
    """All of them, by source and then by target."""
    source = np.repeat(np.arange(len(height)), height)
    lead = np.arange(len(source)) - (np.cumsum(height) - height)[source]
    target = panels.owner[panels.rows[panels.top[source] + lead]]
    begins = np.flatnonzero((lead == 0) | (target != np.roll(target, 1)))
    return Strips(source[begins], target[begins], lead[begins], np.diff(begins, append=len(source)))


@kernel
def _cut_tree(parent: Array, costs: Array, grain: float, load: Array, stage: Array, branch: Array) -> None:
    """A panel joins the branches of its children of the highest stage, unless that makes the load exceed the grain.

    `branch` receives the last panel of each panel's branch.
    """
    for s in range(len(parent)):
        if load[s] and load[s] + costs[s] > grain:
            stage[s] += 1
            load[s] = 0.0
        load[s] += costs[s]
        p = parent[s]
        if stage[s] > stage[p]:
            stage[p] = stage[s]
            load[p] = 0.0
        if stage[s] == stage[p]:
            load[p] += load[s]
    for s in range(len(parent) - 1, -1, -1):
        if stage[s] == stage[parent[s]]:
            branch[s] = branch[parent[s]]


def _rounds(strips: Strips, costs: Array, turn: Array, receiver: Array, direction: int) -> Rounds:
    """Each strip goes in the round `turn`, with the rest for its `receiver`. A task's costs add up to about one."""
    size = len(costs)
    keys, parcel = np.unique(turn * size + receiver, return_inverse=True)
    round_of = keys // size
    filled = np.cumsum(np.bincount(parcel, costs)) // 1
    is_first = (np.diff(round_of, prepend=-1) > 0) | (np.diff(filled, prepend=-1) > 0)
    task = (np.cumsum(is_first) - 1)[parcel]

    # Within a task the strips of one target come together, so that it stays in the cache.
    order = np.argsort(task * size + strips.target, kind="stable")
    ends = np.cumsum(np.bincount(task))
    tasks = [strips.take(part[::direction]) for part in np.split(order, ends[:-1])]
    task_costs = np.bincount(task, costs)
    bounds = np.flatnonzero(np.diff(round_of[is_first], prepend=-1, append=-1))
    dearest_first = (start + np.argsort(-task_costs[start:stop]) for start, stop in pairwise(bounds))
    return [[tasks[k] for k in numbers] for numbers in dearest_first][::direction]
