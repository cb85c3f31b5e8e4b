"""Any string as a `layout`, an `order` or a `weight_layout`: it is read as the manual says, or refused.

The readings here go character by character, and share nothing with the package's regular expressions.
"""

import string

import numpy as np
import pytest

import numcol
from tests.support import cases, conv_reference, reference
from tests.support.cases import assert_same_bits, pick

NOISE = [
    *"NGCKLHWOI()*  ",
    *"nk,-_.1[]\\|^$\t\n\0",
    "\u00a0",
    "\u00c9",
    "\uff2e",
    "\ud800",
    "...",
    "**",
    "()",
]


@pytest.fixture
def rounds(request):
    return max(600, 10 * request.config.getoption("--geometries"))


@pytest.fixture
def rng(request, rng):
    return np.random.default_rng([request.config.getoption("--seed"), rng.integers(1 << 32)])


def mangled(rng, text):
    """Most are an edit or two from a sound one, where a parser is likeliest to slip."""
    pieces = list(text)
    for _ in range(pick(rng, [0, 1, 1, 1, 2, 3, 8])):
        at = int(rng.integers(len(pieces) + 1))
        pieces[at : at + int(rng.integers(2))] = pick(rng, [[], [pick(rng, NOISE)], [pick(rng, text)]])
    return "".join(pieces)


def spatial_rank(layout):
    """0 for a string that is no layout."""
    if not set(layout) <= set(string.ascii_uppercase) or len(set(layout)) < len(layout):
        return 0
    rank = len(set(layout) - set("NGC"))
    return rank if rank <= 6 else 0


def read_order(order, layout):
    """The same order in its plainest spelling, or None for a string that is none."""
    words, group, star = [], None, ""
    for character in order:
        if character in ("KL" if star else "NGCKL"):
            (words if group is None else group).append(star + character)
            star = ""
        elif star:
            return None
        elif character == "*":
            star = character
        elif character == "(" and group is None:
            group = []
        elif character == ")" and group:
            words.append(f"({' '.join(word[-1] for word in group)})")
            group = None
        elif not character.isspace():
            return None
    needed = {"K", "L"} | set("NGC") & set(layout)
    counted = all(order.count(letter) in ((1,) if letter in needed else (0, 1)) for letter in "NGCKL")
    return " ".join(words) if counted and group is None and not star else None


def refuses(name, text, function, *arguments, **options):
    with pytest.raises(ValueError, match=name) as caught:
        function(*arguments, **options, **{name: text}, backend="cpu")
    assert repr(text) in str(caught.value)


def test_layouts(rng, rounds):
    accepted = 0
    for _ in range(rounds):
        layout = mangled(rng, cases.draw_layout(rng, pick(rng, [1, 2, 2, 3, 6])))
        ndim = max(0, len(layout) + pick(rng, [0] * 8 + [-1, 1]))
        image = cases.whole_numbers(rng, [pick(rng, [2, 3]) if axis < 5 else 2 for axis in range(ndim)])
        if (rank := spatial_rank(layout)) and ndim == len(layout):
            expected = reference.fast_im2col(image, (2,) * rank, layout=layout)
            assert_same_bits(numcol.im2col(image, 2, layout=layout, backend="cpu"), expected, layout)
            accepted += 1
        else:
            refuses("layout", layout, numcol.im2col, image, 2)
            refuses("layout", layout, numcol.conv, image, np.ones((2, 2)))
    assert 0.1 < accepted / rounds < 0.9


def test_orders(rng, rounds):
    accepted = 0
    for _ in range(rounds):
        layout = cases.draw_layout(rng, rank := pick(rng, [1, 2]))
        order = mangled(rng, cases.draw_order(rng, layout) or "N G (C *K) *L")
        image, kernel = cases.whole_numbers(rng, rng.integers(3, 5, len(layout))), (2, 3)[:rank]
        if plain := read_order(order, layout):
            expected = reference.fast_im2col(image, kernel, layout=layout, order=plain)
            cols = numcol.im2col(image, kernel, layout=layout, order=order, backend="cpu")
            assert_same_bits(cols, expected, (layout, order))
            accepted += 1
        else:
            refuses("order", order, numcol.im2col, image, kernel, layout=layout)
            refuses("order", order, numcol.col2im, image, image.shape, kernel, layout=layout)
    assert 0.1 < accepted / rounds < 0.9


def test_weight_layouts(rng, rounds):
    accepted = 0
    for _ in range(rounds):
        text = mangled(rng, "".join(rng.permutation(list("HW" + pick(rng, ["OI", "GOI", "O", "I", ""])))))
        sizes = {"H": 2, "W": 3, "O": 4, "I": 3, "G": 2}
        weight = cases.whole_numbers(rng, [sizes.get(letter, 1) for letter in text])
        channels = (3 if "I" in text else 1) * (2 if "G" in text else 1)
        image = cases.whole_numbers(rng, (2, channels, 4, 5))
        if {"H", "W"} <= set(text) <= set(sizes) and len(set(text)) == len(text):
            options = {"layout": "NCHW", "weight_layout": text}
            expected = conv_reference.conv(image, weight, **options)
            np.testing.assert_array_equal(
                numcol.conv(image, weight, **options, backend="cpu"), expected, text
            )
            accepted += 1
        else:
            refuses("weight_layout", text, numcol.conv, image, weight, layout="NCHW")
    assert 0.1 < accepted / rounds < 0.9


@pytest.mark.parametrize("value", [b"NCHW", ["N", "C", "H", "W"], ("N", "K", "L"), 4, True, np.array("NCHW")])
@pytest.mark.parametrize("name", ["layout", "order", "weight_layout"])
def test_what_is_no_string(name, value):
    image = np.zeros((1, 1, 3, 3))
    call, second = (numcol.conv, image) if name == "weight_layout" else (numcol.im2col, 2)
    with pytest.raises(TypeError, match=f"{name} must be a string"):
        call(image, second, **{name: value})
