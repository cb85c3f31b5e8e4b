"""An index outside the window is an error, and a function that cannot be compiled is shown its own line."""

import numpy as np
import pytest

from numcol import map_windows

IMAGE = np.float32([[0, 1, 2, 0], [2, 1, 0, 1], [1, 1, 2, 2]])
TABLE = np.arange(3.0)


def one_too_far(w):
    total = 0
    for i in range(len(w) + 1):
        total += w[i, 0]
    return total


def scan(w):
    at = 0
    while w.flat[at] >= 0:
        at += 1
    return at


def by_value(w):
    return w[0, int(w[1, 1]) * 1000 - 1000]


def into_a_table(w):
    return TABLE[int(w[0, 2]) + 1] if w[0, 0] == 0 else 0


@pytest.mark.parametrize(
    ("func", "line"),
    [
        (one_too_far, "total += w[i, 0]"),
        (scan, "while w.flat"),
        (by_value, "* 1000"),
        (into_a_table, "TABLE["),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_index_out_of_range(backend, func, line):
    with pytest.raises(IndexError, match="outside an axis") as caught:
        map_windows(func, IMAGE, 3, backend=backend)
    assert line in str(caught.value) and __file__ in str(caught.value)


def test_one_in_a_long_loop_and_in_one_window_of_many(compiled_backend):
    image = np.zeros((60, 300), np.float32)
    with pytest.raises(IndexError, match=r"total \+= w\[i, 0\]"):
        map_windows(one_too_far, image, (40, 1), backend=compiled_backend)
    image += 1
    assert (map_windows(by_value, image, 3, backend=compiled_backend) == 1).all()
    image[-2, -2] = np.inf
    out = np.full((58, 298), 7, np.float32)
    with pytest.raises(IndexError):
        map_windows(by_value, image, 3, out=out, backend=compiled_backend)
    assert (out == 7).all()


def test_an_index_that_no_window_reaches_is_no_error(backend):
    """Nor do the idle lanes of a vector count, which may hold zeros."""
    result = map_windows(lambda w: w[5] if w[0] == 0 else w[int(w[0])], np.ones(7), 2, backend=backend)
    assert result.tolist() == [1] * 6


def test_the_maximum_of_nothing():
    with pytest.raises(ValueError, match="no values"):
        map_windows(lambda w: max(value for value in w if value > 1), [2, 0, 1], 2, backend="simulator")


def writes(w):
    w[0, 0] = 1
    return 0


def calls_a_helper(w):
    return 1 + writes(w)


def counts_in_a_global(w):
    global TABLE
    TABLE = 1
    return 0


def recursive(w):
    return recursive(w)


MASKED, SETTINGS = np.ma.ones(3), {"scale": 2}


def counter(calls=0):
    def count(w):
        nonlocal calls
        calls += 1
        return calls

    return count


REFUSED = {
    "writing": (calls_a_helper, r"writes to an array.*line \d+\s+w\[0, 0\] = 1"),
    "a name": (lambda w: w.sum() + missing, r"'missing' is not defined.*w\.sum\(\) \+ missing"),  # noqa: F821
    "a call": (lambda w: len(ascii(w)), r"calls ascii.*len\(ascii"),
    "a keyword": (lambda w: w.sum(out=None), r"calls sum with such arguments.*out=None"),
    "a global": (counts_in_a_global, "assigns to TABLE"),
    "a nonlocal": (counter(), "assigns to the nonlocal 'calls'"),
    "str": (lambda w: len(str(w)), "makes text of a value"),
    "repr": (lambda w: len({repr(tap) for tap in w.flat}), "makes text of a value"),
    "an f-string": (lambda w: f"{w[0, 0]}" == "1.0", "makes text of a value"),
    "an array": (lambda w: w, "must return a number"),
    "nothing": (lambda w: None, "must return a number"),
    "parameters": (lambda w, scale: 0, r"\(w, scale\) is called with 1"),
    "recursion": (recursive, "calls itself"),
    "a dict": (lambda w: SETTINGS["scale"], "'SETTINGS', of type dict"),
    "a mask": (lambda w: MASKED[0], "mask would be lost"),
    "an overflow": (lambda w: np.uint8(w[0, 0]) * 256, r"256 is out of bounds for uint8.*\* 256"),
    "no function": ("max", "must be a function"),
}


@pytest.mark.parametrize(("func", "words"), REFUSED.values(), ids=REFUSED)
def test_a_function_that_cannot_be_compiled(func, words):
    out = np.full((1, 2), -1.0)
    with pytest.raises(TypeError, match=f"(?s)func.*{words}"):
        map_windows(func, IMAGE, 3, out=out)
    assert (out == -1).all()


def aliased_list(w):
    first = []
    both = (first, 0)
    first.append(w[0])
    return len(both[0])


def assigns_from_inside(w):
    count = 0

    def bump():
        nonlocal count
        count += 1

    bump()
    return count


def generator_used_twice(w):
    values = (value for value in w)
    return sum(values) + sum(values)


def iterator_used_twice(w):
    values = w.flat
    return sum(values) + sum(values)


def catches(w):
    try:
        return w[9]
    except IndexError:
        return 0


@pytest.mark.parametrize(
    "func", [aliased_list, assigns_from_inside, generator_used_twice, iterator_used_twice, catches]
)
def test_side_effects_are_never_traced(func):
    with pytest.raises(TypeError, match=r"func (needs the CPU|cannot be compiled)"):
        map_windows(func, np.ones(2), 2, backend="simulator")


@pytest.mark.parametrize(
    ("func", "image", "options", "words"),
    [
        (lambda a, b: 0, (IMAGE, IMAGE.T), {}, r"image\[1\] must have the shape"),
        (lambda w, a: 0, IMAGE, {"operands": (np.ones(3),)}, r"operands\[0\] must broadcast"),
        (lambda w: (0, 1), IMAGE, {"out": np.ones((1, 2))}, "a tuple of 2 numbers.*got one"),
        (lambda w: 0, IMAGE, {"dtype": (int, int)}, "one number.*got a tuple of 2"),
        (lambda *windows: 0, (IMAGE,) * 17, {}, "16 arrays"),
    ],
)
def test_arguments_that_do_not_match(func, image, options, words):
    with pytest.raises(ValueError, match=words):
        map_windows(func, image, 3, **options)
