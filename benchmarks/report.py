"""Plain lines as they come, and a summary and the failures at the end."""

import contextlib
import time
import traceback
from collections.abc import Iterator
from pathlib import Path


def say(line: str = "") -> None:
    print(line.rstrip(), flush=True)


def cell(value: float | None, width: int, digits: int = 2) -> str:
    """Always starts with a space, so that a figure too wide for its column stays apart."""
    return f" {'-':>{width - 1}}" if value is None else f" {value:{width - 1}.{digits}f}"


@contextlib.contextmanager
def stopwatch(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    say(f"({what} took {time.perf_counter() - start:.0f} s)")


class Report:
    def __init__(self) -> None:
        self.summary: list[tuple[str, str]] = []
        self.failures: list[str] = []

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """An error fails the run without ending it."""
        try:
            yield
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            self.failures.append(what)
            where = f"{Path(frame.filename).name}:{frame.lineno}"
            say(f"FAILED {what}: {type(error).__name__} at {where}: {str(error).strip()[:600]}")

    def add(self, what: str, measured: str) -> None:
        self.summary.append((what, measured))

    def conclude(self, what: str, measured: str) -> None:
        """Prints it now, and again in the summary."""
        say(f"{what}: {measured}")
        self.add(what, measured)

    def summarise(self) -> None:
        if self.summary:
            say("\nSummary")
            width = max(len(what) for what, _ in self.summary)
            for what, measured in self.summary:
                say(f"{what:{width}}  {measured}")
        if self.failures:
            shown = "; ".join(self.failures[:10])
            say(f"\n{len(self.failures)} FAILED, and are left out of the figures: {shown}")
