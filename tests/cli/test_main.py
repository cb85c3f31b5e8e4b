"""The command line."""

import os
import subprocess
import sys

import numpy as np
import pytest

import numcol
from numcol.cli import demo, demo_jobs
from numcol.cli.main import main
from numcol.runtime import selector

Image = pytest.importorskip("PIL.Image")


def noise(shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.fixture
def photo(tmp_path):
    path = tmp_path / "a photo.png"
    Image.fromarray(noise((21, 30, 3))).save(path)
    return str(path)


@pytest.fixture
def cpu_alone(monkeypatch):
    monkeypatch.setattr(selector, "available_backends", lambda: ["cpu"])
    monkeypatch.setattr(demo_jobs, "run", lambda image: True)


def command(*arguments, **variables):
    line = [sys.executable, "-m", "numcol", *arguments]
    return subprocess.run(line, env=os.environ | variables, capture_output=True, text=True, timeout=300)


def refusal(capsys, *arguments):
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert not out
    assert err.count("\n") == 1
    return err


def test_info_names_versions_backends_and_the_cache(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("NUMCOL_CACHE_DIR", str(tmp_path))
    assert main(["info"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)
    assert (rows["numcol"], rows["numpy"]) == (numcol.__version__, np.__version__)
    assert rows["cache"] == str(tmp_path)
    working = numcol.available_backends()
    for name in selector.NAMES:
        assert rows[name].startswith("works: " if name in working else "unavailable: ")


def test_info_says_why_a_backend_does_not_work():
    done = command("info", NUMBA_DISABLE_JIT="1")
    assert done.returncode == 0, done.stderr
    (row,) = [line for line in done.stdout.splitlines() if line.startswith("cpu")]
    assert "unavailable" in row
    assert "NUMBA_DISABLE_JIT" in row


@pytest.mark.parametrize("arguments", [[], ["other"], ["info", "extra"], ["demo", "a.png", "b.png"]])
def test_bad_arguments_show_the_usage(capsys, arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    assert "usage: python -m numcol" in capsys.readouterr().err


def test_demo_runs_on_cpu_cuda_and_simulator_where_they_work(capsys):
    pytest.importorskip("skimage")
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    names = numcol.available_backends()
    assert "512x512x3, uint8" in out
    assert "16,129 patches" in out
    assert all(f"\n{name}: " in out for name in names)
    assert out.count("equal to NumPy's") == out.count("back exactly") == len(names)
    assert "16x16 crop" in out
    assert out.count("the speed of NumPy") == 3
    assert out.count("the speed of eager") == 2 or "With PyTorch installed" in out


@pytest.mark.parametrize("pixels", [noise((1, 1, 1)), noise((300, 9, 4), np.uint16), np.zeros((5, 5, 2))])
def test_the_demos_jobs_take_any_image_and_notice_a_wrong_result(capsys, monkeypatch, pixels):
    monkeypatch.setattr(demo_jobs, "_networks", lambda image: [])
    monkeypatch.setattr(demo_jobs.stopwatch, "least_seconds", lambda call: 1.0)
    assert demo_jobs.run(pixels)
    monkeypatch.setattr(demo_jobs, "reduce_windows", lambda image, *rest, **options: image + 1)
    assert not demo_jobs.run(pixels)
    assert capsys.readouterr().out.count("MISMATCH with NumPy") == 1


@pytest.mark.parametrize(
    ("pixels", "mode", "suffix", "described"),
    [
        (noise((19, 26)), None, "png", "19x26x1, uint8"),
        (noise((19, 26, 4)), None, "png", "19x26x4, uint8"),
        (noise((19, 26, 3)), None, "jpg", "19x26x3, uint8"),
        (noise((19, 26, 3)), "P", "gif", "19x26x3, uint8"),
        (noise((19, 26)), "1", "png", "19x26x1, uint8"),
        (noise((19, 26), np.uint16), None, "png", "19x26x1, uint16"),
        (noise((19, 26), np.uint16).astype(">u2"), None, "tiff", "19x26x1, uint16"),
        (noise((19, 26)) / np.float32(255), None, "tiff", "19x26x1, float32"),
        (noise((1, 1, 3)), None, "png", "1x1x3, uint8"),
        (noise((3, 9)), None, "png", "3x9x1, uint8"),
    ],
    ids=["grey", "rgba", "jpeg", "palette", "bits", "16-bit", "big-endian", "float", "one pixel", "thin"],
)
def test_demo_takes_any_kind_of_image(capsys, cpu_alone, tmp_path, pixels, mode, suffix, described):
    path, picture = tmp_path / f"image.{suffix}", Image.fromarray(pixels)
    (picture.convert(mode) if mode else picture).save(path)
    assert main(["demo", str(path)]) == 0
    out = capsys.readouterr().out
    assert described in out
    assert "back exactly" in out


@pytest.mark.parametrize(("operation", "against"), [("im2col", "NumPy"), ("col2im", "the image")])
def test_demo_fails_on_one_wrong_value(capsys, cpu_alone, monkeypatch, photo, operation, against):
    def damaged(*arguments, **options):
        result = getattr(numcol, operation)(*arguments, **options)
        result.flat[-1] ^= 1
        return result

    monkeypatch.setattr(demo, operation, damaged)
    assert main(["demo", photo]) == 1
    assert f"MISMATCH with {against}" in capsys.readouterr().out


def test_demo_fails_if_a_backend_does(capsys, cpu_alone, monkeypatch, photo):
    def refuse(*arguments, **options):
        raise numcol.BackendError("it broke")

    monkeypatch.setattr(demo, "im2col", refuse)
    assert main(["demo", photo]) == 1
    assert "FAILED: it broke" in capsys.readouterr().out


def test_demo_needs_a_backend(capsys, monkeypatch, photo):
    monkeypatch.setattr(selector, "available_backends", list)
    assert "no backend works" in refusal(capsys, "demo", photo)


def test_a_missing_file_is_one_line_and_a_failing_status(tmp_path):
    path = tmp_path / "absent.png"
    done = command("demo", str(path))
    assert done.returncode == 2
    assert done.stderr == f"python -m numcol: cannot read {path}: No such file or directory\n"


def test_unreadable_files_are_refused(capsys, photo, tmp_path):
    assert "not an image" in refusal(capsys, "demo", __file__)
    assert f"cannot read {tmp_path}" in refusal(capsys, "demo", str(tmp_path))
    os.truncate(photo, 200)
    assert "truncated" in refusal(capsys, "demo", photo)


def test_a_missing_package_is_named(capsys, monkeypatch, photo):
    monkeypatch.setitem(sys.modules, "skimage.data", None)
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert 'scikit-image: install numcol\'s extra, as in pip install ".[demo]"' in refusal(capsys, "demo")
    assert 'Pillow: install numcol\'s extra, as in pip install ".[demo]"' in refusal(capsys, "demo", photo)
