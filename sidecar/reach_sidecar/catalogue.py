"""The installed plugins: found by entry point, checked by pluggy, and put in order."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Self

import pluggy

from reach_sidecar import hookspecs
from reach_sidecar.settings import Settings

HOOKS = [name for name, value in vars(hookspecs).items() if hasattr(value, "reach_spec")]
_FLAGS = {"default": False, "grants": False, "whole_route": False, "in_replay": True}
# What a hook's function must be, where it matters.
_SHAPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "lifespan": ("an async generator", inspect.isasyncgenfunction),
    "wrap": ("async", inspect.iscoroutinefunction),
    **dict.fromkeys(
        ["wanted", "declare", "applies", "check", "lint", "explain", "replied", "observe"],
        ("a plain function", lambda f: not inspect.iscoroutinefunction(f)),
    ),
}


class PluginError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Plugin:
    name: str
    guard: bool
    settings: type[Settings]
    ranks: Mapping[str, int]
    hooks: Mapping[str, pluggy.HookImpl]
    doc: str
    key: str | None
    lint_rules: tuple[str, ...]
    default: bool
    grants: bool
    whole_route: bool
    in_replay: bool

    def bind(self, hook: str, passed: tuple[str, ...], **fixed: Any) -> Callable[..., Any]:
        """A hook's function, ready to be called with `passed` by position, whichever arguments it asked for."""
        function, names = self.hooks[hook].function, self.hooks[hook].argnames
        if names == passed:
            return function
        if names[: len(passed)] == passed:
            rest = tuple(fixed[name] for name in names[len(passed) :])
            return lambda *values: function(*values, *rest)
        return lambda *values: function(*map((fixed | dict(zip(passed, values, strict=True))).__getitem__, names))

    def ask(self, hook: str, /, **arguments: Any) -> Any:
        impl = self.hooks.get(hook)
        return impl and impl.function(*(arguments[name] for name in impl.argnames))


class Catalogue(dict[str, Plugin]):
    @property
    def by_key(self) -> dict[str, Plugin]:
        return {plugin.key: plugin for plugin in self.values() if plugin.key}

    @classmethod
    def installed(cls) -> Self:
        found: dict[str, object] = {}
        for entry in entry_points(group="reach"):
            if entry.name in found:
                raise PluginError(f"two packages provide a plugin called {entry.name}; uninstall one")
            try:
                found[entry.name] = entry.load()()
            except Exception as error:
                raise PluginError(f"plugin {entry.name} ({entry.value}) does not load: {error!r}") from error
        return cls.of(found)

    @classmethod
    def of(cls, instances: Mapping[str, object]) -> Self:
        manager = pluggy.PluginManager("reach")
        manager.add_hookspecs(hookspecs)
        try:
            for name, instance in instances.items():
                manager.register(instance, name)
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise PluginError(str(error)) from None
        hooks: dict[str, dict[str, pluggy.HookImpl]] = {name: {} for name in instances}
        for hook in HOOKS:
            for impl in getattr(manager.hook, hook).get_hookimpls():
                hooks[impl.plugin_name][hook] = impl
        return cls({name: _describe(name, instances[name], hooks[name]) for name in sorted(instances)})


def _describe(name: str, instance: object, hooks: dict[str, pluggy.HookImpl]) -> Plugin:
    kind, rank = getattr(instance, "kind", None), getattr(instance, "rank", None)
    settings = getattr(instance, "Settings", Settings)
    if kind not in ("guard", "optimiser"):
        raise PluginError(f'plugin {name} must declare kind = "guard" (fails closed) or "optimiser" (fails open)')
    if not isinstance(rank, int) and not (isinstance(rank, dict) and all(isinstance(n, int) for n in rank.values())):
        raise PluginError(f"plugin {name} must declare its rank: a number, or a number for each hook")
    if isinstance(rank, dict) and (unknown := rank.keys() - HOOKS):
        raise PluginError(f"plugin {name} ranks {unknown.pop()}, which is no hook; use one of: {', '.join(HOOKS)}")
    if not (isinstance(settings, type) and issubclass(settings, Settings)):
        raise PluginError(f"the Settings of plugin {name} must be a subclass of reach_sidecar.api.Settings")
    for hook, (shape, fits) in _SHAPES.items():
        if hook in hooks and not fits(hooks[hook].function):
            raise PluginError(f"the {hook} hook of plugin {name} must be {shape}")
    if "declare" in hooks and "serve" not in hooks:
        raise PluginError(f"plugin {name} declares tools, so it needs a serve hook")
    lint_rules = tuple(getattr(instance, "lint_rules", ()))
    if "lint" in hooks and not lint_rules:
        raise PluginError(f"plugin {name} has a lint hook, so it must name its rules in lint_rules")
    ranks = {hook: rank if isinstance(rank, int) else rank.get(hook, 0) for hook in hooks}
    flags = {flag: bool(getattr(instance, flag, usual)) for flag, usual in _FLAGS.items()}
    doc, key = inspect.getdoc(instance) or "", getattr(instance, "key", None)
    return Plugin(name, kind == "guard", settings, ranks, hooks, doc, key, lint_rules, **flags)
