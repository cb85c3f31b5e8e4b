"""Seeded random functions of a window, with every kind of control flow, in Python's own integers."""

from tests.support.cases import pick

_VARIABLES = "a", "b", "c"


class _Writer:
    def __init__(self, rng, kernel):
        self.rng, self.kernel, self.loops, self.count = rng, kernel, [], 0

    def fresh(self, letter):
        self.count += 1
        return f"{letter}{self.count}"

    def choose(self, *ways):
        return pick(self.rng, ways)()

    def index(self, size):
        return self.choose(
            lambda: str(self.rng.integers(-size, size)),
            lambda: f"{pick(self.rng, [*_VARIABLES, *self.loops, *self.loops])} % {size}",
            lambda: f"max(0, min({self.name()}, {size - 1}))",
        )

    def name(self):
        return pick(self.rng, [*_VARIABLES, *self.loops])

    def tap(self):
        return f"int(w[{', '.join(map(self.index, self.kernel))}])"

    def number(self, depth=2):
        if not depth or self.rng.random() < 0.3:
            return self.choose(self.name, self.tap, lambda: str(self.rng.integers(-3, 9)))
        a, b = self.number(depth - 1), self.number(depth - 1)
        return self.choose(
            lambda: f"({a} {pick(self.rng, '+-&|^')} {b})",
            lambda: f"({a} % 50 * {b} % 1009)",
            lambda: f"({a} {pick(self.rng, ['//', '%', '>>'])} {self.rng.integers(1, 5)})",
            lambda: f"{pick(self.rng, ['min', 'max'])}({a}, {b})",
            lambda: f"({a} if {self.condition(depth - 1)} else {b})",
            lambda: f"({a} {pick(self.rng, ['and', 'or'])} {b})",
            lambda: f"abs({a})",
            lambda: f"sum(int(x) for x in w[0] if int(x) > {a})",
            lambda: f"max([{a} - x for x in range(2)])",
        )

    def condition(self, depth=1):
        if not depth or self.rng.random() < 0.6:
            compare = pick(self.rng, ["<", "<=", "==", "!=", ">"])
            return f"{self.choose(self.tap, self.name)} {compare} {self.number(depth)}"
        a, b = self.condition(depth - 1), self.condition(depth - 1)
        return pick(
            self.rng, [f"({a} and {b})", f"({a} or {b})", f"not {a}", f"0 < {self.name()} < {self.tap()}"]
        )

    def simple(self):
        target, other = self.rng.permutation(_VARIABLES)[:2]
        return self.choose(
            lambda: [f"{target} = {self.number()} % 5003"],
            lambda: [
                f"{target} {pick(self.rng, '+-')}= {self.choose(self.tap, lambda: 1, lambda: 70_000_000)}"
            ],
            lambda: [f"{target} += {self.condition(0)}"],
            lambda: [f"{target}, {other} = {other}, {target} + 1"],
        )

    def branch(self, depth):
        lines = [f"if {self.condition()}:", *self.block(depth, may_leave=True)]
        if self.rng.random() < 0.3:
            lines += f"elif {self.condition()}:", *self.block(depth, may_leave=True)
        return lines + (["else:", *self.block(depth, may_leave=True)] if self.rng.random() < 0.4 else [])

    def loop(self, depth):
        at = self.fresh("i")
        length = pick(self.rng, [0, 1, 2, 3] if len(self.loops) > 1 else [0, 1, 3, 5, 18, 35])
        head = self.choose(
            lambda: [f"for {at} in range({length}):"],
            lambda: [
                f"for {at} in range({self.name()} % 7, {self.tap()} % 9, {pick(self.rng, [1, 2, -1])}):"
            ],
            lambda: [
                f"for {at}, value in enumerate(w{'[0]' if self.loops else '.flat'}):",
                "    a += int(value)",
            ],
            lambda: [f"{at} = 0", f"while {at} < {length}:", f"    {at} += 1"],
            lambda: [f"{at} = {self.tap()} % 6", f"while {at} and {self.condition()}:", f"    {at} -= 1"],
            lambda: [
                f"{at} = 0",
                "while True:",
                f"    {at} += 1",
                f"    if {at} > {self.tap()} % 5:",
                "        break",
            ],
        )
        self.loops.append(at)
        body = self.block(depth)
        self.loops.pop()
        return head + body + (["else:", *self.block(depth)] if self.rng.random() < 0.2 else [])

    def block(self, depth, may_leave=False):
        lines = []
        for _ in range(self.rng.integers(1, 4)):
            nests = depth and self.rng.random() < 0.6
            lines += pick(self.rng, [self.branch, self.loop])(depth - 1) if nests else self.simple()
        if may_leave and self.rng.random() < 0.4:
            lines.append(
                pick(self.rng, [f"return {self.number(1)}", *["break", "continue"] * 2 * bool(self.loops)])
            )
        return [f"    {line}" for line in lines]


def draw(rng, kernel, depth=3):
    """The function, and its source."""
    writer = _Writer(rng, kernel)
    lines = [
        "def program(w):",
        "    a, b, c = 0, 1, int(w[0, 0])",
        *writer.block(depth),
        "    return a + 3 * b + 7 * c",
    ]
    source, scope = "\n".join(lines) + "\n", {}
    exec(source, scope)
    return scope["program"], source
