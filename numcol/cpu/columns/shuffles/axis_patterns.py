"""A kind of tile along one axis: its sites, grouped by what the axis contributes to their pattern.

An *entry* says that an element of the source, perhaps with a weight, goes to an element of the target. A
whole pattern's entries are the outer sum of its axes'. Arrays are held as bytes, so that they can be keys.
"""

from typing import NamedTuple

import numpy as np


class AxisPattern(NamedTuple):
    length: int  # the bytes of the target that it spans, or 0 if the axis lies outside the patterns
    entries: bytes  # rows of (target, source, weight) offsets


class Group(NamedTuple):
    pattern: AxisPattern
    sites: bytes  # rows of (target, source) offsets


Kind = tuple[Group, ...]


def rows(content: bytes, columns: int) -> np.ndarray:
    return np.frombuffer(content, np.int64).reshape(-1, columns)


def kind_of(targets: np.ndarray, lengths: np.ndarray, site: np.ndarray, entries: np.ndarray) -> Kind:
    """From each site's offset in the target and its length, and a tile's entries with the `site` of each."""
    order = np.lexsort((entries[:, 1], entries[:, 0], site))
    site, entries = site[order], entries[order]
    bounds = site.searchsorted(np.arange(len(targets) + 1))
    origins = np.zeros((len(targets), 3), np.int64)
    origins[:, 0] = targets
    origins[:, 1] = np.append(entries[:, 1], 0)[bounds[:-1]]
    content, cuts = (entries - origins[site]).tobytes(), (bounds * origins[0].nbytes).tolist()
    groups: dict[tuple[int, bytes], list[int]] = {}
    for index, length in enumerate(lengths.tolist()):
        groups.setdefault((length, content[cuts[index] : cuts[index + 1]]), []).append(index)
    return tuple(Group(AxisPattern(*key), origins[sites, :2].tobytes()) for key, sites in groups.items())


def site_bounds(count: int, block: int) -> np.ndarray:
    """Cuts `count` values into sites of `block`. The last takes what is left over."""
    block = max(block, 1)
    return np.append(np.arange(max(count // block, 1)) * block, count)


def sources(kind: Kind) -> np.ndarray:
    """Every offset in the source that a tile reads along one axis, sorted."""
    each = [np.add.outer(rows(sites, 2)[:, 1], rows(pattern.entries, 3)[:, 1]) for pattern, sites in kind]
    return np.unique(np.concatenate(each, None))
