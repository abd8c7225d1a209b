"""Every public class, function, method and property, by its full name."""

import inspect
import re

import mlpfit
import mlpfit.sklearn


def _members(cls):
    for name, member in vars(cls).items():
        is_code = inspect.isroutine(member) or isinstance(member, property)
        # scikit-learn adds the methods that route metadata.
        if is_code and (name == "__call__" or not re.match(r"_|set_\w+_request", name)):
            yield name, getattr(cls, name)


TOP_LEVEL = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (mlpfit, mlpfit.core, mlpfit.sklearn)
    for name in module.__all__
    if name != "core"
}
PUBLIC = TOP_LEVEL | {
    f"{owner}.{name}": member
    for owner, value in TOP_LEVEL.items()
    if inspect.isclass(value)
    for name, member in _members(value)
    if not hasattr(value, "_fields") or name not in value._fields
}
