"""Fills the disk cache from several processes, since one compiles a kernel at a time.

It also screens the jobs. A kernel that faults leaves its process's GPU context useless, and here that process
is not the one that measures.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Protocol, TypeVar

from benchmarks.devices import DEVICES, Device
from benchmarks.report import Report

_MOST_WORKERS = 16  # each holds a GPU context


class _Labelled(Protocol):
    @property
    def label(self) -> str: ...


Job = TypeVar("Job", bound=_Labelled)


def _failures(device_name: str, call_once: Callable[[Device, Job], None], jobs: list[Job]) -> list[str]:
    device, report = DEVICES[device_name](), Report()
    for job in jobs:
        with report.attempt(f"{device_name} {job.label}"):
            call_once(device, job)
            device.synchronize()
        try:
            device.release()
        except RuntimeError:  # the context is lost, which is not the fault of the jobs that remain
            break
    return report.failures


def survivors(
    device: str, call_once: Callable[[Device, Job], None], jobs: list[Job], report: Report
) -> list[Job]:
    """The jobs less those that failed, which are reported."""
    count = min(_MOST_WORKERS, os.cpu_count() or 1, len(jobs))
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        for share in [
            pool.submit(_failures, device, call_once, jobs[start::count]) for start in range(count)
        ]:
            with report.attempt(f"{device} compiling"):
                report.failures += share.result()
    return [job for job in jobs if f"{device} {job.label}" not in report.failures]
