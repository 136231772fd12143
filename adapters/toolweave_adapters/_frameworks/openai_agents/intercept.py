"""Changes what some attributes of one object read as, while it stays the same object."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from functools import partial
from types import new_class
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")
View = Callable[[Any, Any], Any]
"""Given an object and its own value of an attribute, gives what that attribute is to read as."""


class StandsFor:
    """A base for what a view gives in place of a value. Assigning one back stores that value.

    `dataclasses.replace` and `Agent.clone` read every field and assign it to a new object.
    """

    own: Any


class Views:
    """A set of views by attribute name, to apply to objects of any class.

    Args:
        unchanged: Properties that are to be worked out from the object's own values.
    """

    def __init__(self, views: Mapping[str, View], unchanged: Iterable[str] = ()) -> None:
        self._views, self._unchanged = views, unchanged
        self._classes: WeakValueDictionary[type, type] = WeakValueDictionary()

    def apply(self, target: T) -> T:
        """Give `target` a subclass of its class that has the views, unless it has one already."""
        base = type(target)
        if not is_intercepted(target):
            if (subclass := self._classes.get(base)) is None:
                subclass = self._classes[base] = self._subclass(base)
            object.__setattr__(target, "__class__", subclass)
        return target

    def _subclass(self, base: type) -> type:
        # The SDK tells agents of one name apart by the names of their classes and their hooks'.
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__slots__": ()}
        subclass = new_class(base.__name__, (base,), {}, lambda body: body.update(names))
        type.__setattr__(subclass, "_toolweave_base", base)
        if is_dataclass(base):  # a dataclass is equal only to one of its own class
            type.__setattr__(subclass, "__eq__", _equal)
        for name, view in self._views.items():
            type.__setattr__(subclass, name, _Attribute(subclass, name, view))
        for name in self._unchanged:
            type.__setattr__(subclass, name, property(partial(_own, name)))
        return subclass


def is_intercepted(target: object) -> bool:
    """Whether views have been applied to it."""
    return "_toolweave_base" in vars(type(target))


def without_views(target: T) -> T:
    """A twin that shares the target's state, and reads as the target did before."""
    if not is_intercepted(target):
        return target
    twin: T = object.__new__(vars(type(target))["_toolweave_base"])
    object.__setattr__(twin, "__dict__", vars(target))
    return twin


def changed_copy(target: T, changes: Mapping[str, Any]) -> T:
    """A shallow copy without views, in which some attributes have other values."""
    other = object.__new__(type(without_views(target)))
    vars(other).update(vars(target), **changes)
    return other


def _equal(target: object, other: object) -> bool:
    return without_views(target) == without_views(other)


def _own(name: str, target: object) -> Any:
    return getattr(without_views(target), name)


class _Attribute:
    def __init__(self, owner: type, name: str, view: View) -> None:
        self._owner, self._name, self._view = owner, name, view

    def __get__(self, target: Any, _: type | None = None) -> Any:
        if target is None:
            return getattr(self._owner.__base__, self._name)
        state, name = vars(target), self._name
        own = state[name] if name in state else getattr(super(self._owner, target), name)
        return self._view(target, own)

    def __set__(self, target: Any, value: Any) -> None:
        vars(target)[self._name] = value.own if isinstance(value, StandsFor) else value

    def __delete__(self, target: Any) -> None:
        del vars(target)[self._name]
