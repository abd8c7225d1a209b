"""The pure core: functions of arrays, for use under your own `jit`, `scan` and `vmap`."""

from mlpfit.core.learning import Info, Learner, State, learner

__all__ = ["Info", "Learner", "State", "learner"]
