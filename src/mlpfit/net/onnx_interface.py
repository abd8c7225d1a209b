"""What a program sees of an ONNX file beside its function, which a net from one keeps.

The structs are stored in MlpJson as they are, so renaming a field changes the file format.
"""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, structs

OLDEST_OPSET, NEWEST_OPSET = 9, 17
"""Of those that are written. Gelu, Mish and RMS norms are newer, and are spelt out."""
Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
ElementType = Literal[
    "float32", "float64", "float16", "bfloat16", "bool",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip


class OnnxValue(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An input or an output."""

    name: Annotated[str, Meta(min_length=1)]
    shape: tuple[Size | str | None, ...]
    """An axis that is left open has a name, or None."""
    dtype: ElementType = "float32"
    constant: tuple[bool | int | float, ...] | None = None
    """The numbers of an output that never changes, such as a version."""
    tanh: bool = False
    """Whether an output is the tanh of the net's."""

    def __post_init__(self) -> None:
        if self.constant is None:
            return
        try:
            with np.errstate(over="ignore"):
                is_finite = np.isfinite(self.as_array()).all()
        except OverflowError:
            is_finite = False
        if not is_finite:
            raise ValueError("A constant must be finite in its dtype")

    @property
    def is_nets(self) -> bool:
        """Whether an output is just what the net gives."""
        return self.constant is None and not self.tanh

    def as_array(self) -> np.ndarray:
        return np.array(self.constant, self.dtype).reshape(self.shape)  # type: ignore[arg-type]


class OnnxInterface(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    input: OnnxValue
    outputs: tuple[OnnxValue, ...]
    opset: Annotated[int, Meta(ge=OLDEST_OPSET, le=NEWEST_OPSET)] = NEWEST_OPSET
    left_out: tuple[str, ...] = ()
    """The outputs that a caller may not know to be missing, as they chose none."""
    metadata: tuple[tuple[str, str], ...] = ()
    doc_string: str = ""
    domain: str = ""
    model_version: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0

    def __post_init__(self) -> None:
        names = [value.name for value in (self.input, *self.outputs)]
        if len(set(names)) < len(names) or not any(each.is_nets for each in self.outputs):
            raise ValueError("The names must differ, and an output must be the net's")
        msgspec.json.encode(self)  # It refuses text that is not Unicode.

    @classmethod
    def usual(cls, inputs: int, outputs: int) -> "OnnxInterface":
        """That of a net which did not come from such a file."""
        return cls(
            OnnxValue("input", ("batch", inputs)), (OnnxValue("output", ("batch", outputs)),)
        )

    def fitted(self, inputs: int, outputs: int) -> "OnnxInterface":
        """For a net of these widths. A shape that no longer fits, as after `select`, is flat."""
        rows = self.input.shape[0] if len(self.input.shape) > 1 else 1

        def fit(value: OnnxValue, width: int) -> OnnxValue:
            fixed = [size for size in value.shape if isinstance(size, int)]
            wanted = (0, width * rows) if isinstance(rows, int) else (1, width)
            fits = (len(value.shape) - len(fixed), math.prod(fixed)) == wanted
            is_kept = fits or value.constant is not None
            return value if is_kept else structs.replace(value, shape=(rows, width))

        ends = fit(self.input, inputs), tuple(fit(each, outputs) for each in self.outputs)
        return structs.replace(self, input=ends[0], outputs=ends[1])
