"""Dask with two worker processes against one, each on one thread, from Zarr to Zarr."""

import argparse
import contextlib
import functools
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask.array as da
import distributed
import numba
import numpy as np
import zarr

import numcol
from benchmarks.report import Report, cell, say

_SIDE, _CHUNK = 4096, 1024
_ROUNDS = 2


def _blur(image: Any) -> Any:
    taper = np.hanning(65).astype(np.float32)
    return numcol.conv(image, np.outer(taper, taper) / taper.sum() ** 2, padding="same", pad_mode="reflect")


def _sharpen(image: Any) -> Any:
    def func(batch: np.ndarray) -> np.ndarray:
        return 2 * batch - batch.mean((1, 2), keepdims=True)

    return numcol.map_patches(func, image, 16, stride=4, weights="hann")


_CASES = {"conv": _blur, "map_patches": _sharpen}


@contextlib.contextmanager
def _client(workers: int, directory: str) -> Iterator[distributed.Client]:
    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=directory,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        for worker in client.nthreads():  # Numba's count is local to the thread that runs the tasks
            client.submit(numba.set_num_threads, 1, workers=worker, pure=False).result()
        yield client


def _store(
    case: Callable[[Any], Any], source: zarr.Array, target: zarr.Array, client: distributed.Client
) -> None:
    case(da.from_zarr(source)).store(target, lock=False, scheduler=client)


def _measure(device: object, options: argparse.Namespace, report: Report) -> None:
    side = max(2, round(_SIDE / _CHUNK / options.shrink**0.5)) * _CHUNK
    image = np.random.default_rng(0).random((side, side), np.float32)
    say(f"\nA {side}x{side} float32 image in {_CHUNK}x{_CHUNK} chunks; seconds, the least of {_ROUNDS}")
    say(f"{'':12}{'1 worker':>11}{'2 workers':>11}{'ratio':>8}")
    with (
        tempfile.TemporaryDirectory() as directory,
        _client(1, directory) as one,
        _client(2, directory) as two,
    ):
        source, target = (
            zarr.create_array(Path(directory, name), data=image, chunks=(_CHUNK, _CHUNK))
            for name in ("source", "target")
        )
        for name in options.case:
            with report.attempt(name):
                runs = [
                    functools.partial(_store, _CASES[name], source, target, client) for client in (one, two)
                ]
                expected = _CASES[name](image)
                for run in runs:  # which also loads the kernels
                    target[...] = 0
                    run()
                    np.testing.assert_allclose(target[...], expected, atol=1e-4)
                rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(_ROUNDS)]
                alone, together = np.min(rounds, axis=0)
                ratio = alone / together
                say(f"{name:12}{cell(alone, 11)}{cell(together, 11)}{cell(ratio, 8)}")


if __name__ == "__main__":
    from benchmarks import command  # not above: each worker imports this module, and needs no PyTorch

    flags = command.parser("benchmarks.chunked", __doc__, {"--case": list(_CASES)})
    flags.set_defaults(device="cpu")
    sys.exit(command.run(flags, _measure))
