"""A fill-reducing order: approximate minimum degree (Amestoy, Davis and Duff, 1996).

Eliminating the variable p joins its neighbours into a clique. The quotient graph keeps that clique as one *element*
with the list L_p, so it never outgrows the matrix. A variable i lists its elements E_i, then the variables A_i that it
touches in no element. After each pivot

    L_p = (A_p ∪ ⋃_{e ∈ E_p} L_e) − {p}
    d_i = min(n − k,  d_i + |L_p − {i}|,  |A_i| + |L_p − {i}| + Σ_{e ∈ E_i} |L_e − L_p|)      for i in L_p

bounds the degree from above. Variables with the same lists merge into one *supervariable*, and sizes count its members.

The next pivot has the least degree or, by a second rule, the least fill per member: (d_i² − |L_p − {i}|²) / |i|, since
the pairs within L_p are joined already. The root of that is at most d_i, so one queue serves both rules.
"""

import math

import numpy as np

from sommerpy.base.arrays import Array, Sparse
from sommerpy.linalg.sparse.blas import at, kernel, step

NONE = -1
POOL_ROOM = 1.5  # the live lists never grow, so any ratio from 1 up will do; more means fewer compactions
WORK_PER_CALL = 2**22  # variables updated between returns to Python, where an interrupt is noticed

NODE = np.dtype(
    [
        ("start", "i8"),  # of its list in the pool
        ("length", "i4"),  # of its list; 0 once the node is merged or absorbed
        ("weight", "i4"),  # members of a supervariable; 0 for any other node
        ("seen", "i4"),  # the latest pivot whose L_p holds this variable, or meets this element
        ("outside", "i4"),  # how much of its neighbourhood lies outside that L_p
        ("degree", "i4"),  # d_i of a variable, |L_e| of an element
        ("elements", "i4"),  # |E_i|
        ("bucket", "i4"),  # its score while it queues, its hash while it is in L_p
        ("next", "i4"),  # in that bucket
        ("previous", "i4"),
        ("leader", "i4"),  # the node that it is eliminated with
        ("turn", "i4"),  # of a pivot
        ("listed_by", "i4"),  # the latest variable to mark its list for comparison
    ],
    align=True,
)


def minimum_degree(pattern: Sparse, by_fill: bool = False) -> Array:
    """The rows of a symmetric pattern with a full diagonal, in the order of their elimination."""
    n = pattern.shape[0]
    nodes, pool = _quotient_graph(pattern)
    queue, hashed = np.full((2, n + 1), NONE, np.int32)
    free = int(nodes["length"].sum())  # where the unused part of the pool begins
    left = int(nodes["weight"].sum())  # variables still to eliminate
    _enqueue_all(nodes, queue)
    while left:
        if free + left > len(pool):
            crowded = pool
            pool = np.empty_like(crowded)
            free = _compact(nodes, crowded, pool)
        free, left = _eliminate(nodes, pool, queue, hashed, free, left, by_fill)
    leader = nodes["leader"]
    while not np.array_equal(leader, further := leader[leader]):
        leader = further
    return np.argsort(nodes["turn"][leader], kind="stable")


def _quotient_graph(pattern: Sparse) -> tuple[Array, Array]:
    """The graph before any pivot. Dense rows, such as the intercept's, would be read at every pivot: they go last."""
    n = pattern.shape[0]
    counts = np.diff(pattern.indptr)
    ordinary = counts <= max(16, 10 * math.sqrt(n))
    leader = _first_twins(pattern)
    weight = np.bincount(leader, minlength=n) * ordinary
    kept = np.flatnonzero(weight)
    rows = pattern[kept] if len(kept) < n else pattern
    row = np.repeat(kept, np.diff(rows.indptr))
    edge = (weight > 0)[rows.indices] & (row != rows.indices)
    row = row[edge]
    neighbours = rows.indices[edge]
    lengths = np.bincount(row, minlength=n)
    nodes = np.zeros(n, NODE)
    nodes["start"] = np.cumsum(lengths) - lengths
    nodes["length"] = lengths
    nodes["degree"] = np.bincount(row, weight[neighbours], n)
    nodes["weight"] = weight
    nodes["seen"] = nodes["listed_by"] = NONE
    nodes["leader"] = leader
    nodes["turn"] = counts  # pivots take negative turns
    pool = np.empty(int(POOL_ROOM * len(neighbours)) + n, np.int32)
    pool[: len(neighbours)] = neighbours
    return nodes, pool


def _first_twins(pattern: Sparse) -> Array:
    """For each row, the first with the same columns, as the traits of one animal have.

    Rows are compared by a sum of random keys. A chance match could only cost some fill.
    """
    keys = np.random.default_rng(0).integers(2**64, size=pattern.shape[0], dtype=np.uint64)
    sums = np.add.reduceat(keys[pattern.indices], pattern.indptr[:-1])
    _, first, twins = np.unique(sums, return_index=True, return_inverse=True)
    return first[twins]


@step
def _enqueue(nodes: Array, queue: Array, i: int, score: int) -> None:
    node = nodes[i]
    node.bucket = score
    node.next = queue[score]
    node.previous = NONE
    if node.next != NONE:
        nodes[node.next].previous = i
    queue[score] = i


@step
def _dequeue(nodes: Array, queue: Array, i: int) -> None:
    node = nodes[i]
    if node.next != NONE:
        nodes[node.next].previous = node.previous
    if node.previous != NONE:
        nodes[node.previous].next = node.next
    else:
        queue[node.bucket] = node.next


@kernel
def _enqueue_all(nodes: Array, queue: Array) -> None:
    for i in range(len(nodes)):
        if nodes[i].weight:
            _enqueue(nodes, queue, i, np.int64(nodes[i].degree))


@kernel
def _compact(nodes: Array, crowded: Array, pool: Array) -> int:
    """Copy the live lists to the front of a new pool, and return their total length."""
    free = 0
    for i in range(len(nodes)):
        node = nodes[i]
        for k in range(node.length):
            pool[free + k] = crowded[node.start + k]
        node.start = free
        free += node.length
    return free


@kernel
def _eliminate(
    nodes: Array, pool: Array, queue: Array, hashed: Array, free: int, left: int, by_fill: bool
) -> tuple[int, int]:
    """Take pivots while the pool has room. Returns the end of its used part, and the number of variables left."""
    lowest = work = 0
    while left and free + left <= len(pool) and work < WORK_PER_CALL:
        while queue[lowest] == NONE:
            lowest += 1
        p = np.int64(queue[lowest])
        pivot = nodes[p]
        pivot.turn = -left
        left -= pivot.weight
        _form_element(nodes, pool, queue, p, free)
        _measure_elements(nodes, pool, p)
        left -= _prune_variables(nodes, pool, hashed, p)
        _merge_twins(nodes, pool, hashed, p)
        work += pivot.length
        lowest = min(lowest, _score_variables(nodes, pool, queue, p, left, by_fill))
        free += pivot.length
    return free, left


@step
def _form_element(nodes: Array, pool: Array, queue: Array, p: int, free: int) -> None:
    """Write L_p at `free`, take its variables out of the queue, and absorb the elements of p."""
    pivot = nodes[p]
    _dequeue(nodes, queue, p)
    pivot.weight = pivot.degree = 0
    end = free
    for k in range(pivot.elements + 1):
        source = nodes[pool[pivot.start + k]] if k < pivot.elements else pivot
        skipped = 0 if k < pivot.elements else pivot.elements
        for place in range(source.start + skipped, source.start + source.length):
            i = np.int64(pool[place])
            if nodes[i].weight and nodes[i].seen != p:
                nodes[i].seen = p
                _dequeue(nodes, queue, i)
                pivot.degree += nodes[i].weight
                pool[end] = i
                end += 1
        source.length = 0
    pivot.start = free
    pivot.length = end - free


@step
def _measure_elements(nodes: Array, pool: Array, p: int) -> None:
    """Find |L_e − L_p| for each element that meets L_p."""
    clique = at(pool, nodes[p].start)
    for member in range(nodes[p].length):
        node = nodes[clique[member]]
        listed = at(pool, node.start)
        weight = node.weight
        for k in range(node.elements):
            element = nodes[np.uint32(listed[k])]
            element.outside = (element.outside if element.seen == p else element.degree) - weight
            element.seen = p


@step
def _prune_variables(nodes: Array, pool: Array, hashed: Array, p: int) -> int:
    """Replace by p what it covers in the lists of L_p, and hash them.

    A variable with no other neighbour is eliminated along with p. Returns how many are.
    """
    clique = at(pool, nodes[p].start)
    eliminated = 0
    for member in range(nodes[p].length):
        i = clique[member]
        node = nodes[i]
        listed = at(pool, node.start)
        kept = outside = checksum = 0
        for k in range(node.elements):
            element = nodes[np.uint32(listed[k])]
            if element.length and element.outside:
                outside += element.outside
                checksum += listed[k]
                listed[kept] = listed[k]
                kept += 1
            else:
                element.length = 0  # aggressive absorption: it lies within L_p
        elements = kept
        for k in range(node.elements, node.length):
            other = nodes[np.uint32(listed[k])]
            if other.weight and other.seen != p:
                outside += other.weight
                checksum += listed[k]
                listed[kept] = listed[k]
                kept += 1
        if not kept:
            eliminated += node.weight
            node.leader = p
            node.weight = node.length = 0
            continue
        # There is room: i came into L_p through an entry that has just been dropped.
        listed[kept] = listed[elements]
        listed[elements] = p
        node.elements = elements + 1
        node.length = kept + 1
        node.outside = min(outside, node.degree)
        node.bucket = checksum % len(hashed)
        node.next = hashed[node.bucket]
        hashed[node.bucket] = i
    nodes[p].degree -= eliminated
    return eliminated


@step
def _merge_twins(nodes: Array, pool: Array, hashed: Array, p: int) -> None:
    """Merge the variables of L_p that have the same lists, and empty the hash table."""
    clique = at(pool, nodes[p].start)
    for member in range(nodes[p].length):
        if not nodes[clique[member]].weight:
            continue
        bucket = nodes[clique[member]].bucket
        i = hashed[bucket]
        hashed[bucket] = NONE
        while i != NONE:
            if nodes[i].weight and nodes[i].next != NONE:
                _absorb_twins(nodes, pool, i)
            i = nodes[i].next


@step
def _absorb_twins(nodes: Array, pool: Array, i: int) -> None:
    """Merge into i those after it in its bucket whose lists equal its own."""
    node = nodes[i]
    _mark_list(nodes, pool, i, i)
    j = node.next
    while j != NONE:
        other = nodes[j]
        shared = 0
        if other.length == node.length:
            while shared < node.length and nodes[pool[other.start + shared]].listed_by == i:
                shared += 1
        if shared == node.length:
            node.weight += other.weight
            other.leader = i
            other.weight = other.length = 0
        j = other.next
    _mark_list(nodes, pool, i, np.int32(NONE))


@step
def _mark_list(nodes: Array, pool: Array, i: int, mark: int) -> None:
    for place in range(nodes[i].start, nodes[i].start + nodes[i].length):
        nodes[pool[place]].listed_by = mark


@step
def _score_variables(nodes: Array, pool: Array, queue: Array, p: int, left: int, by_fill: bool) -> int:
    """Bound the degrees in L_p and put its variables back in the queue. Returns their lowest score."""
    pivot = nodes[p]
    clique = at(pool, pivot.start)
    kept = 0
    lowest = left
    for member in range(pivot.length):
        i = np.int64(clique[member])
        node = nodes[i]
        if node.weight:
            node.degree = min(node.outside + pivot.degree, left) - node.weight
            fill = float(node.degree) ** 2 - float(pivot.degree - node.weight) ** 2
            score = int(math.sqrt(fill / node.weight) if by_fill else node.degree)
            _enqueue(nodes, queue, i, score)
            lowest = min(lowest, score)
            clique[kept] = i
            kept += 1
    pivot.length = kept
    return lowest
