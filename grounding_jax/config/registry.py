"""Registry of model and encoder classes by name. Stored files hold a name, never code."""

import importlib.metadata
from collections.abc import Callable
from typing import Any

from grounding_jax.errors import GroundingError
from grounding_jax.io import validation


def is_built_in(registered_class: type) -> bool:
    """Returns whether this package defines `registered_class`.

    Only then may its outputs be cached on disk: a change to a user's class cannot be detected.
    """
    return registered_class.__module__.startswith("grounding_jax.")


class Registry:
    """Maps names to model or encoder classes. A name may have one class for each base class."""

    def __init__(self, category: str, *base_classes: type) -> None:
        self._category, self._base_classes = category, base_classes
        self._entry_point_group = f"grounding_jax.{category}s"
        self.classes: dict[tuple[str, type], type] = {}

    def register[Registered: type](self, name: str) -> Callable[[Registered], Registered]:
        """Returns a class decorator that registers its class as `name`.

        Args:
            name: The name by which configs refer to the class.

        Returns:
            A decorator that returns its class unchanged.

        Raises:
            GroundingError: `name` is not a non-empty string. The decorator raises it if the class
                has none of the registry's base classes, or if another class is registered as
                `name`.
        """
        category = self._category
        if not isinstance(name, str) or not name:
            raise GroundingError(f'register needs a name, as in @{category}s.register("mine")')

        def register_class(new_class: Registered) -> Registered:
            matching_bases = [
                base_class
                for base_class in self._base_classes
                if isinstance(new_class, type) and issubclass(new_class, base_class)
            ]
            if not matching_bases:
                base_names = " or ".join(
                    f"{category}s.{base_class.__name__}" for base_class in self._base_classes
                )
                raise GroundingError(f"the {category} {name!r} must be a subclass of {base_names}")
            # A config file or a notebook cell may run repeatedly, which redefines its classes.
            existing_class = self.classes.get((name, matching_bases[0]), new_class)
            if existing_class is not new_class and (
                is_built_in(existing_class) or existing_class.__qualname__ != new_class.__qualname__
            ):
                raise GroundingError(
                    f"the {category} name {name!r} is taken, "
                    f"by the class {existing_class.__qualname__}"
                )
            self.classes[name, matching_bases[0]] = new_class
            return new_class

        return register_class

    def get_class(self, name: str, base_class: type) -> Any:
        """Returns the subclass of `base_class` that is registered as `name`, or None.

        An installed package's entry point may provide the class, or a module that registers it.
        """
        if (name, base_class) not in self.classes:
            for entry_point in importlib.metadata.entry_points(
                group=self._entry_point_group, name=name
            ):
                try:
                    loaded = entry_point.load()
                except Exception as error:  # Third-party code can raise any exception.
                    raise GroundingError(f"cannot import {entry_point.value} ({error})") from error
                if isinstance(loaded, type):
                    self.register(name)(loaded)
        return self.classes.get((name, base_class))

    def get_name(self, registered_class: type) -> str:
        """Returns the first name under which `registered_class` was registered."""
        return next(
            name for (name, _), candidate in self.classes.items() if candidate is registered_class
        )

    def require_class(self, name: str, base_class: type) -> Any:
        """Like `get_class`, but raises `GroundingError` if no class is registered as `name`."""
        if registered_class := self.get_class(name, base_class):
            return registered_class
        installed_names = importlib.metadata.entry_points(group=self._entry_point_group).names
        known_names = {key for key, base in self.classes if base is base_class} | installed_names
        description = self._category if len(self._base_classes) == 1 else base_class.__name__
        raise GroundingError(
            f"no {description} {name!r} is registered"
            f"{validation.format_suggestion(name, sorted(known_names - {name}))} "
            f"(for a custom class, give --config with the file that registers it, "
            f"or in Python run that file first)"
        )
