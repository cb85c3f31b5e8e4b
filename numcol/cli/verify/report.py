"""The lines that describe a case and its speed."""

from numcol.cli.verify.cases import Case, Shape
from numcol.cli.verify.trial import Outcome

_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


def _joined(sizes: Shape) -> str:
    return "x".join(map(str, sizes))


def title(case: Case) -> str:
    facts = [
        case.dtype + (f" as {case.compute_dtype}" if case.compute_dtype else ""),
        f"{case.layout} {_joined(case.shape_of('image'))}",
        f"kernel {_joined(case.per_axis(case.kernel))}",
    ]
    for name, plain in ("stride", 1), ("padding", 0), ("dilation", 1):
        if set(values := getattr(case, name)) != {plain}:
            facts.append(f"{name} {_joined(values)}")
    if case.convolves:
        facts.append(f"{case.filters} filters" + (f" in {case.groups} groups" if case.groups > 1 else ""))
    return f"{case.operation}: {', '.join(facts)}"


def speed(case: Case, outcome: Outcome) -> str:
    """A product and its addition are two operations. Bytes are those of the input and of the result."""
    work, unit = (2 * case.products, "FLOP/s") if case.convolves else (outcome.moved_bytes, "B/s")
    rate, prefixes = work / outcome.seconds, _PREFIXES if case.convolves else _PREFIXES[1:]
    usual = prefixes[0]
    # The usual unit stays for as long as it shows a digit.
    scale, prefix = usual if rate >= usual[0] / 100 else next((p for p in prefixes if rate >= p[0]), (1, ""))
    return f"{outcome.seconds * 1e3:10.3f} ms {rate / scale:9.3f} {prefix + unit:7}"
