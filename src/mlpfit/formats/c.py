"""Writing a C99 header that predicts. It allocates nothing, and includes only `math.h`."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.saving import write_atomically
from mlpfit.base.types import AnyArray, ArrayLike
from mlpfit.net import graph
from mlpfit.net.affine import Float32Scaling
from mlpfit.net.folding import float32_scaling, keeping_usable_scaling
from mlpfit.net.net import Net

# Each is written so that NaN goes through it, and does not turn into a plausible number.
_SOFTPLUS = "((v < 0.0f ? 0.0f : v) + log1pf(expf(-fabsf(v))))"
_ACTIVATIONS = {
    "relu": "v < 0.0f ? 0.0f : v",
    "relu6": "v < 0.0f ? 0.0f : v > 6.0f ? 6.0f : v",
    "leaky_relu": "v < 0.0f ? {alpha} * v : v",
    "elu": "v < 0.0f ? expm1f(v) : v",
    "selu": "1.05070099f * (v < 0.0f ? 1.67326324f * expm1f(v) : v)",
    "sigmoid": "1.0f / (1.0f + expf(-v))",
    "hard_sigmoid": "v < -2.5f ? 0.0f : v > 2.5f ? 1.0f : 0.2f * v + 0.5f",
    "tanh": "tanhf(v)",
    "softplus": _SOFTPLUS,
    "softsign": "v / (1.0f + fabsf(v))",
    "swish": "v / (1.0f + expf(-v))",
    "mish": f"v * tanhf{_SOFTPLUS}",
    "gelu": "0.5f * v * erfcf(-0.707106781f * v)",
    "gelu_new": "0.5f * v * (1.0f + tanhf(0.797884561f * (v + 0.044715f * v * v * v)))",
    "sin": "sinf(v)",
}
_MAX_NAME_BYTES = 4095
"""The longest string that a C99 compiler must take."""
_NUMBERS_A_LINE = 6
_HEADER = """\
/* A net written by mlpfit. It needs C99 or C++, and only math.h (link with -lm).
 *
 *   float in[{NAME}_INPUTS], out[{NAME}_OUTPUTS];
 *   {name}_predict(in, out);
 *
 * It keeps no state, so any thread may call it. Its arrays take {stack} bytes of the stack.
 */
#ifndef MLPFIT_{NAME}_H
#define MLPFIT_{NAME}_H

#include <math.h>

#define {NAME}_INPUTS {inputs}
#define {NAME}_OUTPUTS {outputs}

{definitions}/* `out` may be the same array as `in`. */
static inline void {name}_predict(const float *in, float *out) {{
{body}
}}

#endif
"""
_AFFINE = """\
/* y = x * w + b, where w has a row of `outputs` for each input. */
static inline void {name}_affine(
    const float *x, long inputs, const float *w, const float *b, float *y, long outputs) {{
  for (long o = 0; o < outputs; o++) y[o] = 0.0f;
  for (long i = 0; i < inputs; i++, w += outputs) {{
    const float v = x[i];
    for (long o = 0; o < outputs; o++) y[o] += v * w[o];
  }}
  for (long o = 0; o < outputs; o++) y[o] += b[o];
}}
"""
_NAMES = """\
/* In UTF-8. It is a null pointer if there is no such {side}. */
static inline const char *{name}_{side}_name(long i) {{
  static const char *const names[] = {{
{names}
  }};
  return i >= 0 && i < {count} ? names[i] : 0;
}}
"""


def write(net: Net, path: Path) -> None:
    net = keeping_usable_scaling(net)
    name = _prefix(path)
    function = _PredictFunction(net, name)
    definitions = [*function.constants, *_name_functions(net, name), _AFFINE.format(name=name)]
    text = _HEADER.format(
        name=name,
        NAME=name.upper(),
        inputs=net.sizes[0],
        outputs=net.sizes[-1],
        stack=f"{4 * sum(function.arrays.values()):,}",
        definitions="".join(f"{definition}\n" for definition in definitions),
        body=textwrap.indent("\n".join(function.lines()), "  "),
    )
    write_atomically(path, text.encode("ascii"))


def _prefix(path: Path) -> str:
    """The start of the header's identifiers: the file's name, as far as C can spell it."""
    stem = "" if path == Path("/dev/stdout") else path.stem
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    return name if name[:1].isalpha() else f"net_{name}".rstrip("_")


class _PredictFunction:
    """The statements of `predict`, and the constants and local arrays that they use."""

    def __init__(self, net: Net, name: str) -> None:
        self.constants: list[str] = []
        self.arrays: dict[str, int] = {}
        """The length of each local array."""
        self._net, self._name = net, name
        self._statements: list[str] = []
        self._x, self._width = "in", net.sizes[0]
        """The array that has the values so far, and their number."""
        self._forked: dict[int, str] = {}
        scaling = float32_scaling(net, "A C header")
        if scaling is not None:
            self._scale(scaling)
        for operation in graph.lower(net.layers):
            self._add(operation)
        self._each(f"out[i] = {self._x}[i];")

    def lines(self) -> list[str]:
        arrays = ", ".join(f"{name}[{length}]" for name, length in self.arrays.items())
        return [f"float {arrays};", *self._statements]

    def _add(self, operation: graph.Operation) -> None:
        match operation:
            case graph.Affine():
                self._affine(operation)
            case graph.Norm():
                self._normalize(operation)
            case graph.Activation() if operation.name in _ACTIVATIONS:
                arguments = {key: _literal(value) for key, value in operation.arguments.items()}
                self._map(_ACTIVATIONS[operation.name].format(**arguments))
            case graph.Activation(name="softmax" | "log_softmax"):
                self._softmax(is_log=operation.name == "log_softmax")
            case graph.Fork():
                self._forked[operation.layer] = self._x
            case graph.Join():
                self._map(f"v + {self._forked[operation.layer]}[i]")
                del self._forked[operation.layer]
            case _:
                raise graph.refusal(operation, self._net.layers, "our C header")

    def _scale(self, scaling: Float32Scaling) -> None:
        offset = self._constant("offset", scaling.offset)
        remainder = self._constant("offset_remainder", scaling.remainder)
        self._map(
            f"((v - {offset}[i]) - {remainder}[i]) * {self._constant('scale', scaling.scale)}[i]"
        )
        if scaling.clip is not None:
            clip = _literal(scaling.clip)
            self._map(f"v < -{clip} ? -{clip} : v > {clip} ? {clip} : v")

    def _affine(self, affine: graph.Affine) -> None:
        weights, x, inputs = self._net.weights[affine.layer], self._x, self._width
        w = self._constant(f"w{affine.layer}", weights.kernel)
        b = self._constant(f"b{affine.layer}", weights.bias)
        self._move(affine.units)
        self._statements += [
            f"{self._name}_affine({x}, {inputs}, {w}, {b}, {self._x}, {affine.units});"
        ]

    def _normalize(self, norm: graph.Norm) -> None:
        weights, count = self._net.weights[norm.layer].norms[norm.role], _literal(self._width)
        label = f"{norm.role}{norm.layer}"
        if norm.centres:
            self._sum(f"{label}_sum", "v")
            self._map(f"v - {label}_sum / {count}")
        self._sum(f"{label}_squares", "v * v")
        deviation = f"sqrtf({label}_squares / {count} + {_literal(norm.epsilon)})"
        self._statements.append(f"const float {label}_scale = 1.0f / {deviation};")
        scaled = f"v * {label}_scale * {self._constant(f'{label}_gain', weights.gain)}[i]"
        if norm.centres:
            scaled += f" + {self._constant(f'{label}_offset', weights.offset)}[i]"
        self._map(scaled)

    def _softmax(self, *, is_log: bool) -> None:
        top, total = (f"{word}{len(self._statements)}" for word in ("top", "total"))
        self._statements.append(f"float {top} = {self._x}[0];")
        self._each(f"{top} = {self._x}[i] > {top} ? {self._x}[i] : {top};")
        self._sum(total, f"expf(v - {top})")
        self._map(f"(v - {top}) - logf({total})" if is_log else f"expf(v - {top}) / {total}")

    def _map(self, expression: str) -> None:
        """Replace each value `v`. That is done in place, unless the values are needed again."""
        x = self._x
        if x == "in" or x in self._forked.values():
            self._move(self._width)
        self._each(f"{{ const float v = {x}[i]; {self._x}[i] = {expression}; }}")

    def _sum(self, variable: str, expression: str) -> None:
        self._statements.append(f"float {variable} = 0.0f;")
        self._each(f"{{ const float v = {self._x}[i]; {variable} += {expression}; }}")

    def _each(self, statement: str) -> None:
        self._statements.append(f"for (long i = 0; i < {self._width}; i++) {statement}")

    def _move(self, width: int) -> None:
        """Go on in a local array that holds nothing which is still needed."""
        in_use = {self._x, *self._forked.values()}
        self._x = next((x for x in self.arrays if x not in in_use), f"x{len(self.arrays)}")
        self.arrays[self._x] = max(width, self.arrays.get(self._x, 0))
        self._width = width

    def _constant(self, label: str, numbers: AnyArray) -> str:
        name, flat = f"{self._name}_{label}", numbers.ravel()
        lines = (
            ", ".join(map(_literal, flat[start : start + _NUMBERS_A_LINE]))
            for start in range(0, flat.size, _NUMBERS_A_LINE)
        )
        listed = ",\n  ".join(lines)
        self.constants.append(f"static const float {name}[{flat.size}] = {{\n  {listed}\n}};\n")
        return name


def _literal(number: ArrayLike) -> str:
    """The shortest literal of a float32. NumPy's own `str` would follow its print options."""
    return f"{np.format_float_scientific(np.float32(number), trim='0')}f"


def _name_functions(net: Net, name: str) -> Iterator[str]:
    encoding = net._encoding
    inputs, outputs = encoding.input_names, encoding.output_names
    if encoding.classes:
        labels = (str(label) for own in encoding.classes for label in own)
        outputs = tuple(labels)[-net.sizes[-1] :]  # A lone output is the second class's.
    for side, names in ("input", inputs), ("output", outputs):
        if names:
            listed = ",\n".join(f"    {_string(text)}" for text in names)
            yield _NAMES.format(name=name, side=side, names=listed, count=len(names))


def _string(text: str) -> str:
    """A string literal in which no character can end it, start a comment or make a trigraph."""
    content = text.encode(errors="backslashreplace")
    if len(content) > _MAX_NAME_BYTES:
        raise InputError(
            f"C's strings have at most {_MAX_NAME_BYTES:,} bytes, unlike {quote(text)}."
        )
    escaped = re.sub(rb"[^\w .,:=()+-]", lambda found: b"\\%03o" % ord(found[0]), content)
    return f'"{escaped.decode()}"'
