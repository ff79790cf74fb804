"""Lazy registries of named components, which other distributions extend through entry points."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points

from dpp.errors import DppError


class UnknownPluginError(DppError):
    """No component has the requested name in this process."""


class Registry[T]:
    """Maps names to components. `builtins` maps names to `module:attribute` paths, imported on first use."""

    def __init__(self, group: str, builtins: Mapping[str, str], kind: str) -> None:
        self.kind, self.group = kind, group
        self._builtins = {name: EntryPoint(name, path, group) for name, path in builtins.items()}
        self._components: dict[str, T] = {}

    def _get_entry_points(self) -> dict[str, EntryPoint]:
        return {entry.name: entry for entry in entry_points(group=self.group)} | self._builtins

    def get_names(self) -> list[str]:
        return sorted({*self._get_entry_points(), *self._components})

    def register(self, name: str, component: T) -> None:
        """Add `component` for this process only. The ONNX conversion subprocess needs an entry point."""
        # Shadowing a name would make the two engines run different components.
        if name in self.get_names():
            raise DppError(f"A {self.kind} named {name!r} is already registered; choose another name")
        self._components[name] = component

    def get(self, name: str) -> T:
        if name not in self._components:
            entry = self._builtins.get(name) or self._get_entry_points().get(name)
            if entry is None:
                raise UnknownPluginError(
                    f"There is no {self.kind} {name!r}; choose from {', '.join(self.get_names())}, or "
                    f"install the package that declares it in the entry point group {self.group!r}"
                )
            try:
                self._components[name] = entry.load()
            except (ImportError, AttributeError) as error:
                raise DppError(
                    f"Cannot import the {self.kind} {name!r} from {entry.value}: {error}"
                ) from error
        return self._components[name]
