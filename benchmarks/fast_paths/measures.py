"""What a fast path can be judged by. Less is better."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import timing
from benchmarks.devices import Device
from benchmarks.timing import Call


class Measure(NamedTuple):
    unit: str
    take: Callable[[Device, Call], float]
    warm_calls: int = 2  # the second call of a size may choose its kernel again


def _time(device: Device, call: Call) -> float:
    return 1e6 * device.time({"call": call}, {})["call"]


def _host_time(device: Device, call: Call) -> float:
    return 1e6 * timing.host_times({"call": call}, device.synchronize, rounds=5)["call"]


def _first_call(device: Device, call: Call) -> float:
    device.synchronize()
    return 1e6 * timing.seconds(lambda: (call(), device.synchronize()))


TIME = Measure("us", _time)
HOST_TIME = Measure("us on the host", _host_time)
FIRST_CALL = Measure("us, first call", _first_call, warm_calls=0)  # with planning, but without compiling
ELAPSED = Measure("us by the clock", _first_call)  # for a call that no CUDA graph can capture
MEMORY = Measure("KiB at the peak", lambda device, call: device.peak_bytes(call) / 1024, warm_calls=0)
