"""Where the entries of a sparse Cholesky factor lie, from the pattern and an order alone.

The parent of column j in the *elimination tree* is the first row below the diagonal in L[:, j]. Row i of L is the union
of the tree's paths from the entries of C[i, :i] up to i. Columns with nearly the same rows form a *supernode*, which is
stored dense, with some zeros, in *panels* of limited width. Rows and columns are numbered by their turn in the order.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sommerpy.base.arrays import Array
from sommerpy.linalg.sparse.blas import kernel

ROOT = -1
PANEL_WIDTH = 256
# What a supernode costs beyond its arithmetic, in flops: for each entry of the square that it updates, and at all.
SCATTER_COST = 20.0
FIXED_COST = 1000.0


class Graph(NamedTuple):
    """A pattern in an order: turn k goes to the row `order[k]`, and `turn` is the inverse."""

    indptr: Array
    indices: Array
    order: Array
    turn: Array

    @classmethod
    def of(cls, indptr: Array, indices: Array, order: Array) -> "Graph":
        turn = np.empty(len(order), np.int64)
        turn[order] = np.arange(len(order))
        shared = np.require(indices, np.int32, ("C", "W"))
        return cls(indptr.astype(np.int64), shared, order.astype(np.int64), turn)

    def reordered(self, turns: Array) -> "Graph":
        return Graph.of(self.indptr, self.indices, self.order[turns])


class Panels(NamedTuple):
    """The layout of L. Panel s is a column-major block of the values, from `offset[s]`.

    Its columns are `first[s]:first[s + 1]`. Its rows are `rows[top[s]:bottom[s]]`, sorted, so its own columns lead.
    The panels of one supernode share their list of rows, and so their `bottom`.
    """

    first: Array
    offset: Array
    top: Array
    bottom: Array
    rows: Array
    owner: Array  # the panel of each column


@dataclass(frozen=True, eq=False)
class Supernodes:
    """Runs of columns, in an order that puts children first. Only `panels` takes more memory than the pattern."""

    graph: Graph
    width: Array
    height: Array
    parent: Array

    @cached_property
    def _cuts(self) -> tuple[Array, Array]:
        """The first column of each panel, then n; and the supernode of each panel."""
        pieces = (self.width + PANEL_WIDTH - 1) // PANEL_WIDTH
        supernode = np.repeat(np.arange(len(pieces)), pieces)
        piece = np.arange(len(supernode)) - _offsets(pieces)[supernode]
        first = _offsets(self.width)[supernode] + piece * self.width[supernode] // pieces[supernode]
        return np.append(first, self.width.sum()), supernode

    @cached_property
    def panel_shapes(self) -> tuple[Array, Array]:
        """The height and the width of each panel."""
        first, supernode = self._cuts
        columns_before = first[:-1] - _offsets(self.width)[supernode]  # in the same supernode
        return self.height[supernode] - columns_before, np.diff(first)

    @cached_property
    def flops(self) -> float:
        height, width = self.panel_shapes
        return float(width @ (height * (height - width) + width**2 / 3))

    @cached_property
    def panels(self) -> Panels:
        first, supernode = self._cuts
        height, width = self.panel_shapes
        starts = _offsets(self.height)
        rows = np.empty(starts[-1], np.int32)
        ends = starts[:-1].copy()
        latest = np.full(len(self.width), ROOT)
        _list_rows(self.graph, _runs(self.width), self.parent, ends, latest, rows)
        bottom = starts[1:][supernode]
        return Panels(first, _offsets(height * width), bottom - height, bottom, rows, _runs(width))

    def slots(self, graph: Graph) -> Array:
        """Where L stores each entry of a matrix in this order; −1 for those whose column comes before their row."""
        kind = np.int32 if self.panels.offset[-1] < 2**31 else np.int64
        slots = np.full(len(graph.indices), -1, kind)
        _find_slots(graph, self.panels, np.empty_like(graph.turn), slots)
        return slots


def find_supernodes(graph: Graph) -> Supernodes:
    """The supernodes of L, in an order with the same fill as the graph's."""
    n = len(graph.order)
    parent = np.full(n, ROOT)
    _elimination_tree(graph, parent, shortcut=np.full(n, ROOT))

    postorder = np.empty(n, np.int64)
    _postorder(parent, size=np.ones(n, np.int64), place=postorder)
    turns = np.argsort(postorder)
    graph = graph.reordered(turns)
    parent = np.append(postorder, ROOT)[parent[turns]]

    counts = np.zeros(n, np.int64)
    _count_columns(graph, parent, latest=np.full(n, ROOT), joined=np.arange(n), counts=counts)

    children = np.lexsort((-counts, parent))  # of each parent, the tallest first
    width = np.ones(n, np.int64)
    head = np.arange(n)
    _amalgamate(children, parent, counts, width, waste=np.zeros(n), head=head)

    heads, supernode = np.unique(head, return_inverse=True)
    return Supernodes(
        graph.reordered(np.argsort(head, kind="stable")),
        width=width[heads],
        height=width[heads] + counts[heads] - 1,
        parent=np.append(supernode, ROOT)[parent[heads]],
    )


def _offsets(sizes: Array) -> Array:
    return np.append(0, np.cumsum(sizes))


def _runs(sizes: Array) -> Array:
    return np.repeat(np.arange(len(sizes)), sizes)


@kernel
def _elimination_tree(graph: Graph, parent: Array, shortcut: Array) -> None:
    """Row i adopts the roots of the trees that its entries lie in."""
    for i in range(len(parent)):
        for entry in range(graph.indptr[graph.order[i]], graph.indptr[graph.order[i] + 1]):
            j = graph.turn[graph.indices[entry]]
            while j != ROOT and j < i:
                above = shortcut[j]
                shortcut[j] = i
                if above == ROOT:
                    parent[j] = i
                j = above


@kernel
def _postorder(parent: Array, size: Array, place: Array) -> None:
    """Number the columns so that each subtree is a run that ends in its root."""
    for j in range(len(parent)):
        if parent[j] != ROOT:
            size[parent[j]] += size[j]
    unused = len(parent)
    for j in range(len(parent) - 1, -1, -1):
        # Each subtree takes the end of what its parent has left. From here on, size[j] is the end of what j has left.
        if parent[j] == ROOT:
            place[j] = unused - 1
            unused -= size[j]
        else:
            place[j] = size[parent[j]] - 1
            size[parent[j]] -= size[j]
        size[j] = place[j]


@kernel
def _count_columns(graph: Graph, parent: Array, latest: Array, joined: Array, counts: Array) -> None:
    """The entries in each column of L, without listing them (after Gilbert, Ng and Peyton, 1994).

    Give row i a weight of +1 at each of its entries, −1 where the paths from two successive entries meet, and −1 at
    the parent of i. The weights in the subtree of j then sum to 1 if L[i, j] is an entry, and otherwise to 0.
    """
    for j in range(len(parent)):
        for entry in range(graph.indptr[graph.order[j]], graph.indptr[graph.order[j] + 1]):
            i = graph.turn[graph.indices[entry]]
            if i < j:
                continue
            counts[j] += 1
            meeting = latest[i]
            latest[i] = j
            if meeting != ROOT:
                while joined[meeting] != meeting:  # in postorder, the paths meet at the first unfinished ancestor
                    joined[meeting] = joined[joined[meeting]]
                    meeting = joined[meeting]
                counts[meeting] -= 1
        if parent[j] != ROOT:
            joined[j] = parent[j]
    for j in range(len(parent)):
        if parent[j] != ROOT:
            counts[parent[j]] += counts[j] - 1


@kernel
def _amalgamate(children: Array, parent: Array, counts: Array, width: Array, waste: Array, head: Array) -> None:
    """Join a supernode to its parent's while the flops wasted on zeros cost less than keeping it apart.

    `head` receives the last column of each column's supernode, and `width` holds at the heads.
    """
    for j in children:
        p = parent[j]
        if p == ROOT:
            continue
        below = float(counts[j] - 1)
        padded = float(counts[p] - 1 + width[p])
        wasted = waste[j] + width[j] * (padded - below) * (padded + below + width[j])
        if padded == below or wasted <= SCATTER_COST * below**2 + FIXED_COST:
            head[j] = p
            width[p] += width[j]
            waste[p] += wasted
    for j in range(len(parent) - 1, -1, -1):
        head[j] = head[head[j]]


@kernel
def _list_rows(graph: Graph, supernode: Array, parent: Array, end: Array, latest: Array, rows: Array) -> None:
    """Append each row in turn to the supernodes on its paths, so that their lists come out sorted."""
    for i in range(len(supernode)):
        for entry in range(graph.indptr[graph.order[i]], graph.indptr[graph.order[i] + 1]):
            j = graph.turn[graph.indices[entry]]
            s = supernode[j]
            while j <= i and s != ROOT and s <= supernode[i] and latest[s] != i:
                rows[end[s]] = latest[s] = i
                end[s] += 1
                s = parent[s]


@kernel
def _find_slots(graph: Graph, panels: Panels, place: Array, slots: Array) -> None:
    for s in range(len(panels.top)):
        height = panels.bottom[s] - panels.top[s]
        for k in range(height):
            place[panels.rows[panels.top[s] + k]] = k
        for j in range(panels.first[s], panels.first[s + 1]):
            for entry in range(graph.indptr[graph.order[j]], graph.indptr[graph.order[j] + 1]):
                i = graph.turn[graph.indices[entry]]
                if i >= j:
                    slots[entry] = panels.offset[s] + (j - panels.first[s]) * height + place[i]
