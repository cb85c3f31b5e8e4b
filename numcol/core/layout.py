"""The two small languages that name axes: `layout` for the image and `order` for the columns."""

import re

from numcol.core.window import MAX_RANK

PLAIN_LETTERS = "NGC"
SPATIAL_LETTERS = "ABEDHW"  # an image without a layout takes the last of these


def spatial_letters(layout: str) -> str:
    return "".join(letter for letter in layout if letter not in PLAIN_LETTERS)


def check_pattern(name: str, value: object) -> None:
    if not isinstance(value, str):
        example = {"layout": "NCHW", "order": "N (C K) L", "weight_layout": "OIHW"}[name]
        raise TypeError(f'{name} must be a string such as "{example}"; got {value!r}')


def _default_layout(shape: tuple[int, ...], rank: int | None) -> str:
    ndim = len(shape)
    if rank is None and ndim == 3:
        raise ValueError(
            f"a {shape} image with an integer kernel_size is ambiguous: pass "
            'layout="HWC" or layout="CHW" for a picture, layout="NCW" for signals, layout="DHW" for a volume'
        )
    if rank is None:
        rank = ndim if ndim <= 2 else ndim - 2
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"an image must have 1 to {MAX_RANK} spatial axes; got shape {shape} and no layout")
    letters = SPATIAL_LETTERS[-rank:]
    if ndim == rank + 1:
        raise ValueError(
            f"a {shape} image with a {rank}-D window is ambiguous: "
            f'pass layout="{letters}C", layout="C{letters}" or layout="N{letters}"'
        )
    if ndim not in (rank, rank + 2):
        raise ValueError(
            f"a {rank}-D kernel_size needs an image with {rank} or {rank + 2} axes, or a layout; "
            f"got shape {shape}"
        )
    return letters if ndim == rank else "NC" + letters


def parse_layout(layout: str | None, shape: tuple[int, ...], rank: int | None) -> str:
    """One letter for each axis of an image. `rank` is the window's, if it has one."""
    if layout is None:
        return _default_layout(shape, rank)
    if not re.fullmatch("[A-Z]+", layout) or len(set(layout)) < len(layout):
        raise ValueError(f'layout must be distinct capital letters, such as "NCHW"; got {layout!r}')
    if len(layout) != len(shape):
        raise ValueError(f"layout {layout!r} names {len(layout)} axes, but the image's shape is {shape}")
    spatial = len(spatial_letters(layout))
    if not 1 <= spatial <= MAX_RANK:
        raise ValueError(
            f"layout must have 1 to {MAX_RANK} spatial axes (letters other than N, G and C); got {layout!r}"
        )
    if rank not in (None, spatial):
        raise ValueError(f"layout {layout!r} has {spatial} spatial axes, but kernel_size has {rank} entries")
    return layout


def _default_order(layout: str) -> str:
    order = "N G L (K C)" if layout.endswith("C") else "N G (C K) L"
    return "".join(letter for letter in order if letter in layout or letter not in PLAIN_LETTERS)


_NAME = r"(?:[NGC]|\*?[KL])"
_AXIS = re.compile(rf"{_NAME}|\((?:\s*{_NAME})+\s*\)")

Atom = tuple[str, int]  # N, G or C with 0; or K or L with a spatial axis


def parse_order(order: str | None, layout: str) -> tuple[tuple[Atom, ...], ...]:
    """For each axis of the columns, the atoms that it merges, outermost first."""
    if order is None:
        order = _default_order(layout)
    if _AXIS.sub("", order).strip():
        raise ValueError(
            "order must consist of N, G, C, K, L, *K and *L, some in parentheses that do not nest, "
            f'such as "N (C K) L"; got {order!r}'
        )
    for letter in "NGCKL":
        needed = letter in "KL" or letter in layout
        if order.count(letter) > 1 or (needed and letter not in order):
            raise ValueError(
                f"order must name {letter} once for layout {layout!r}; "
                f"got {order!r}, which names it {order.count(letter)} times"
            )
    rank = len(spatial_letters(layout))
    axes: list[tuple[Atom, ...]] = []
    for text in _AXIS.findall(order):
        letters = re.findall("[A-Z]", text)
        atoms = tuple((letter, axis) for letter in letters for axis in range(rank if letter in "KL" else 1))
        axes += [(atom,) for atom in atoms] if text.startswith("*") else [atoms]
    return tuple(axes)
