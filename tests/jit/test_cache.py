"""The disk cache of kernels, and what must not compile again. Each test has a process of its own."""

import os
import shutil
from pathlib import Path

import numcol


def files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


# One small kernel, since these tests compile it again and again.
TINY = """
    import numcol
    results = []
    count = compiles(lambda: results.append(numcol.im2col(np.float32([1, 2, 3]), 2).tolist()))
    assert results == [[[1, 2], [2, 3]]]
    print("compiled" if count else "loaded")
"""


def test_an_unwritable_cache(python, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert python(TINY, NUMCOL_CACHE_DIR=tmp_path / "file" / "cache") == "compiled"


def flipped(content):
    middle = len(content) // 2
    return (
        content[:middle] + bytes(byte ^ 0x10 for byte in content[middle : middle + 8]) + content[middle + 8 :]
    )


def test_a_damaged_cache_mends_itself(python, tmp_path):
    cache = tmp_path / "cache"
    assert python(TINY, NUMCOL_CACHE_DIR=cache) == "compiled"
    for damage in lambda content: content[: len(content) // 2], flipped:
        for path in files(cache):
            path.write_bytes(damage(path.read_bytes()))
        assert python(TINY, NUMCOL_CACHE_DIR=cache) == "compiled"
    assert python(TINY, NUMCOL_CACHE_DIR=cache) == "loaded"


def test_an_edited_package_never_runs_a_stale_kernel(python, tmp_path):
    package = tmp_path / "numcol"  # beside the script, so it is the one imported
    shutil.copytree(Path(numcol.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    code = """
        import numcol
        assert numcol.__path__ == [os.path.join(os.path.dirname(__file__), "numcol")]
        print(numcol.col2im(np.ones((2, 2), np.float16), (3,), 2).tolist())
    """
    assert python(code) == "[1.0, 2.0, 1.0]"
    # A helper in another file than the kernel, with the same time stamp: all that Numba's own cache misses.
    helpers = package / "jit" / "casts.py"
    stamp = helpers.stat()
    with helpers.open("a") as file:
        file.write("\ndecode = lambda builder, *rest, old=decode: builder.fneg(old(builder, *rest))\n")
    os.utime(helpers, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert python(code) == "[-1.0, -2.0, -1.0]"


def test_a_new_image_size_compiles_nothing(python, tmp_path, compiled_backend):
    code = f"""
        from pathlib import Path
        entries = lambda: set(Path(os.environ["NUMCOL_CACHE_DIR"]).rglob("*"))
        work(56, {compiled_backend!r})
        before = entries()
        assert before
        print([compiles(work, size, {compiled_backend!r}) for size in (4, 7, 57, 128, 501)])
        print(len(entries() - before))
    """
    assert python(code, NUMCOL_CACHE_DIR=tmp_path / "cache").splitlines() == ["[0, 0, 0, 0, 0]", "0"]


def test_padding_that_comes_with_a_new_size_compiles_nothing(python, tmp_path):
    code = """
        import numcol

        def tiles(side):
            options = {"stride": 4, "padding": "cover", "pad_mode": "reflect"}
            numcol.col2im(numcol.im2col(np.ones((side, side)), 4, **options), (side, side), 4, **options)

        print(compiles(tiles, 8) > 0, compiles(tiles, 9))
    """
    assert python(code, NUMCOL_CACHE_DIR=tmp_path / "cache") == "True 0"
