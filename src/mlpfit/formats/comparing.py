"""Checking an imported net against the object or the file that it came from, on a few rows."""

from collections.abc import Callable

import numpy as np

from mlpfit.base.checks import FLOAT32_MAX
from mlpfit.base.errors import InputError, told
from mlpfit.base.types import AnyArray, Doubles
from mlpfit.net.net import Net

_TOLERANCE, _COARSE_TOLERANCE = 1e-4, 2e-2
"""How far the outputs may differ, as a share of their size."""
_SIZES = (1, 0.01, 10, 0.3, 3)
"""Small rows show a norm's epsilon, and large ones a clip or a slope."""
_LEAST_ROWS, _MOST_ROWS = 3, 20
_MOST_VALUES = 2**21
"""The most values in one layer. A wide net gets fewer rows, so that they take little memory."""
_MARGIN_OVER_ROUNDING = 16
_FLOAT32_STEP = float(np.finfo(np.float32).eps)


def check_object(
    net: Net, run: Callable[[Doubles], AnyArray], called: str, *, is_coarse: bool = False
) -> None:
    """Refuse the net unless it computes what a live object does, which `run` calls on rows."""
    x = trial_rows(net)
    try:
        found = run(x)
    except Exception as error:
        raise InputError(f"{called} fails on {len(x)} rows: {told(error)}") from error
    causes = (
        "It may have code of its own, draw random numbers, or use a layer more often than its "
        "config says."
    )
    check_same(net, x, found, called, causes=causes, is_coarse=is_coarse)


def trial_rows(net: Net) -> Doubles:
    """Random rows that float32 holds exactly, spread as the inputs are if the net knows how."""
    rows = np.clip(_MOST_VALUES // max(net.sizes), _LEAST_ROWS, _MOST_ROWS)
    x = np.random.default_rng(0).standard_normal((rows, net.sizes[0]))
    x *= np.resize(_SIZES, (rows, 1))
    encoding = net._encoding
    units = encoding.scaling.as_units() if encoding.scaling else encoding.units.inputs
    if units is not None:
        x = units.offset + x / units.scale
    return x.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32).astype(float)


@np.errstate(all="ignore")
def check_same(
    net: Net, x: Doubles, found: AnyArray, called: str, *, causes: str, is_coarse: bool = False
) -> None:
    """Refuse the net unless it gives for `x` what was `found` by running the original.

    `called` is what a message calls the original, and `causes` says why the two might differ. The
    original `is_coarse` if it computes in 16 bits, or in TF32.
    """
    wanted = net._predict_in_doubles(x)
    if found.size != wanted.size:
        raise InputError(
            f"{called} gives an array of shape {found.shape} for {len(x)} rows, but its layers "
            f"give {wanted.shape}."
        )
    found = found.reshape(wanted.shape)
    if is_coarse:
        tolerance = _COARSE_TOLERANCE * abs(wanted).max()
    else:  # Outputs such as 1000 ± 1 are judged by what varies, but never past six digits.
        variation = np.minimum(abs(wanted), abs(wanted - np.median(wanted, 0)))
        sixth_digit = 1e-6 * (abs(wanted) + wanted.std() + 1e-6)
        tolerance = _TOLERANCE * variation.max(1, keepdims=True) + sixth_digit

    # Float32 moves each output too. The original may also round its inputs as it scales them, which
    # matters where they are far from 0.
    nudges = np.random.default_rng(0).choice([-_FLOAT32_STEP, _FLOAT32_STEP], x.shape)
    moved = abs(net.predict(x) - wanted) + abs(net._predict_in_doubles(x * (1 + nudges)) - wanted)
    rounding = np.where(np.isnan(moved), np.inf, moved).max(0)  # A NaN is float32's overflow.

    agrees = abs(found - wanted) <= tolerance + _MARGIN_OVER_ROUNDING * rounding
    if not agrees.all():
        row, column = np.argwhere(~agrees)[0]
        raise InputError(
            f"{called} does not compute what its layers say. On a trial row, it gives "
            f"{found[row, column]:.7g} for output {column}, where they give "
            f"{wanted[row, column]:.7g}. {causes}"
        )
