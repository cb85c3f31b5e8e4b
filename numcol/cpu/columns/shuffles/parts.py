"""A tile along one axis, as *parts*: the places at which the axis has the same entries."""

from typing import NamedTuple

import numpy as np


def frozen(rows: np.ndarray) -> bytes:
    """An array that can be a key."""
    return rows.astype(np.int64, copy=False).tobytes()


def thawed(content: bytes, columns: int) -> np.ndarray:
    return np.frombuffer(content, np.int64).reshape(-1, columns)


class Piece(NamedTuple):
    """What one axis adds to a pattern."""

    length: int  # the bytes of the target that it spans; none, if the axis lies outside the patterns
    entries: bytes  # rows of (target, source, weight) offsets


class Part(NamedTuple):
    piece: Piece
    places: bytes  # rows of (target, source) offsets


Kind = tuple[Part, ...]


def kind_of(targets: np.ndarray, lengths: np.ndarray, place: np.ndarray, entries: np.ndarray) -> Kind:
    """From each place's offset in the target and its length, and from rows of entries with their `place`.

    The entries' offsets count from the start of the tile.
    """
    order = np.lexsort((entries[:, 1], entries[:, 0], place))
    place, entries = place[order], entries[order]
    bounds = place.searchsorted(np.arange(len(targets) + 1))
    origins = np.zeros((len(targets), 3), np.int64)
    origins[:, 0] = targets
    origins[:, 1] = np.append(entries[:, 1], 0)[bounds[:-1]]
    content, cuts = frozen(entries - origins[place]), (bounds * origins[0].nbytes).tolist()
    alike: dict[tuple[int, bytes], list[int]] = {}
    for index, length in enumerate(lengths.tolist()):
        alike.setdefault((length, content[cuts[index] : cuts[index + 1]]), []).append(index)
    return tuple(Part(Piece(*piece), frozen(origins[chosen, :2])) for piece, chosen in alike.items())


def chunks(count: int, chunk: int) -> np.ndarray:
    """The bounds of the places along an index. The last takes what is left over."""
    chunk = max(chunk, 1)
    return np.append(np.arange(max(count // chunk, 1)) * chunk, count)


def sources(kind: Kind) -> np.ndarray:
    """Every offset in the source that a tile has along one axis, in order."""
    each = [np.add.outer(thawed(places, 2)[:, 1], thawed(piece.entries, 3)[:, 1]) for piece, places in kind]
    return np.unique(np.concatenate(each, None))
