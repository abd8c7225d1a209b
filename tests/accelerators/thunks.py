"""Counting launches and kernels in XLA's dump of what a GPU program does, thunk by thunk."""

import re
from dataclasses import dataclass, field

_THUNK = re.compile(r"(?P<indent> *)\d+: k(?P<kind>\w+)")
_CONTAINERS = ("CommandBuffer", "While", "Conditional", "Sequential", "AsyncStart", "Group")
_WITHOUT_WORK = ("AsyncDone",)


@dataclass
class Thunk:
    """One thing that the host does, or that a graph holds."""

    kind: str
    inner: list["Thunk"] = field(default_factory=list)
    test: list["Thunk"] = field(default_factory=list)
    """A loop's test of its bound."""

    def kernels(self, *, tests: bool = True) -> int:
        """Copies count as kernels. A loop counts as one turn, and a branch as all its arms."""
        if self.kind not in _CONTAINERS:
            return int(self.kind not in _WITHOUT_WORK)
        own = self.inner + (self.test if tests else [])
        return sum(thunk.kernels(tests=tests) for thunk in own)

    def launches(self) -> int:
        """The host's calls of the driver, with a loop as one turn."""
        if self.kind == "CommandBuffer":
            return 1
        if self.kind not in _CONTAINERS:
            return self.kernels()
        return sum(thunk.launches() for thunk in self.inner)

    def branches(self) -> int:
        """Those outside any graph or loop. At each, the host waits to learn which arm to launch."""
        if self.kind in ("CommandBuffer", "While"):
            return 0
        return (self.kind == "Conditional") + sum(thunk.branches() for thunk in self.inner)

    def loops(self, *, captured: bool = False) -> list[tuple["Thunk", bool]]:
        """The outermost loops, each with whether it is inside a graph."""
        if self.kind == "While":
            return [(self, captured)]
        captured = captured or self.kind == "CommandBuffer"
        return [found for thunk in self.inner for found in thunk.loops(captured=captured)]


def parse(dump: str) -> Thunk:
    """Nesting goes by indentation, and a loop has its test before the line `body:`."""
    program = Thunk("Sequential")
    open_thunks = [(-1, program)]
    for line in dump.splitlines():
        if line.strip() == "body:":
            depth = max(i for i, (_, thunk) in enumerate(open_thunks) if thunk.kind == "While")
            del open_thunks[depth + 1 :]
            loop = open_thunks[-1][1]
            loop.test, loop.inner = loop.inner, []
        elif match := _THUNK.match(line):
            indent, thunk = len(match["indent"]), Thunk(match["kind"])
            while open_thunks[-1][0] >= indent:
                open_thunks.pop()
            open_thunks[-1][1].inner.append(thunk)
            open_thunks.append((indent, thunk))
    if not program.inner:
        raise ValueError("The dump has no thunks. XLA may have changed its form.")
    return program
