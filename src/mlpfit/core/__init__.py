"""The pure core: functions of arrays, for use under your own `jit`, `scan` and `vmap`."""

from mlpfit.core.learning import Info, Learner, learner
from mlpfit.core.update import State

__all__ = ["Info", "Learner", "State", "learner"]
