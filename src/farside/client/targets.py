"""Where state lives, and what a target's name or URL stands for."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from farside.backends import registry
from farside.backends.api import Backend
from farside.backends.settings import UnknownSetting
from farside.config.documents import read_text, read_toml
from farside.model.errors import SpecError, Unreachable, suggest
from farside.model.resources import parse_named
from farside.model.spec import OPTIONS, Options, parse_options
from farside.model.text import text
from farside.pack.project import nearest_folder_with
from farside.state.disk_full import is_full
from farside.state.home import Home
from farside.state.stat_cache import Memo


@cache
def _home_at(path: str) -> Home:
    return Home(os.path.realpath(path))


def current_home() -> Home:
    if not (path := os.environ.get("FARSIDE_HOME")):
        import platformdirs

        path = platformdirs.user_state_dir("farside")
    return _home_at(os.path.abspath(os.path.expanduser(path)))


@contextlib.contextmanager
def needing_room(home: Home) -> Iterator[None]:
    """What is fetched is kept here first. A wait outlasts a full disk as it does a lost link."""
    try:
        yield
    except OSError as problem:
        if not is_full(problem):
            raise
        raise Unreachable(f"The disk of {home.path} is full; `farside gc` may make room.") from None


def config_path() -> str:
    if os.environ.get("FARSIDE_HOME"):
        return f"{current_home().path}/config.toml"
    import platformdirs

    return f"{platformdirs.user_config_dir('farside')}/config.toml"


class Target(NamedTuple):
    name: str
    url: str
    defaults: Options = {}
    settings: Mapping[str, object] = {}
    registry: str | None = None

    def backend(self, home: Home) -> Backend[Any]:
        kind = registry.backend_class(self.url)
        if not kind:
            cure = suggest(self.url, [*registry.BUILT_IN_SCHEMES, *registry.plug_in_schemes()])
            raise SpecError(f"There is no kind of target {self.url!r}. {cure}")
        settings = dict(self.settings)
        if self.registry and kind.capabilities.takes_registry:
            settings["registry"] = self.registry
        return kind(home, self.url, settings)


class _Config:
    """One TOML file, with complaints about it traced to their lines."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._text = read_text(path)

    @contextlib.contextmanager
    def _at(self, *keys: str, cure: str = "") -> Iterator[None]:
        try:
            yield
        except SpecError as problem:
            position = 0  # tomllib keeps no positions, so look for each key after the last.
            for key in keys:
                pattern = re.compile(rf"^[^#\n]*?(?<![\w-])({re.escape(key)})(?![\w-])", re.M)
                found = pattern.search(self._text, self._text.rfind("\n", 0, position) + 1)
                position = found.start(1) if found else position
            line = self._text.count("\n", 0, position) + 1
            raise SpecError(f"{self._path}, line {line}: {problem}{cure}") from None

    def _table(self, value: object, *keys: str) -> dict[str, Any]:
        with self._at(*keys):
            if not isinstance(value, dict):
                raise SpecError(f"{keys[-1]} must be a table, such as [{'.'.join(keys)}].")
            return value

    def targets(self, table: object, *above: str) -> dict[str, Target]:
        top = self._table(table, *above)
        for key in top.keys() - {"targets", *(() if above else ["notify"])}:  # See recipients.py.
            with self._at(*above, key):
                raise SpecError(f"There is no setting {key!r}. {suggest(key, ['targets'])}")
        named = self._table(top.get("targets", {}), *above, "targets")
        return {name: self._target(named[name], *above, "targets", name) for name in named}

    def _target(self, table: object, *keys: str) -> Target:
        name, settings = keys[-1], dict(self._table(table, *keys))
        cure = f" Or give {name} a `url`, in lower case." * ("url" not in settings)
        url, defaults = str(settings.pop("url", name)), {}
        with self._at(*keys, "url", cure=cure):
            Target(name, url).backend(current_home())
        for option, value in self._table(settings.pop("defaults", {}), *keys, "defaults").items():
            with self._at(*keys, "defaults", option):
                defaults.update(parse_options({option: value}))
        with self._at(*keys, "registry"):
            image_registry = (
                parse_named("registry", text, settings.pop("registry"))
                if "registry" in settings
                else None
            )
        for setting, value in settings.items():
            with self._at(*keys, setting):
                try:
                    Target(name, url, settings={setting: value}).backend(current_home())
                except SpecError as problem:
                    misplaced = setting in OPTIONS and isinstance(problem, UnknownSetting)
                    cure = f" For its jobs, write defaults = {{ {setting} = ... }}." * misplaced
                    raise SpecError(f"{problem}{cure}") from None
        return Target(name, url, defaults, settings, image_registry)


def _read(path: str) -> tuple[dict[str, Target], list[str]]:
    if os.path.basename(path) != "pyproject.toml":
        return _Config(path).targets(read_toml(path)), [path]
    ours = re.search(r"tool\.\W*farside|^\s*farside\s*[.=]", read_text(path), re.M)
    table = read_toml(path).get("tool", {}).get("farside", {}) if ours else {}
    return _Config(path).targets(table, "farside"), [path]


_targets_in = Memo(_read)


def named_targets() -> dict[str, Target]:
    """The built-in targets, then the project's, then the user's, which win."""
    project = nearest_folder_with(os.getcwd(), "pyproject.toml")
    return {
        **{url: Target(url, url) for url in registry.BUILT_IN_SCHEMES},
        **(_targets_in(f"{project}/pyproject.toml") if project else {}),
        **_targets_in(config_path()),
    }


def find_targets(on: tuple[str, ...] | None) -> list[Target]:
    known, source = named_targets(), "on" if on else "FARSIDE_ON"
    names = on or (os.environ.get("FARSIDE_ON") or "local",)
    targets = []
    for name in names:
        scheme = registry.ALIASES.get(name, name)
        target = known.get(name) or known.get(scheme) or Target(name, name)
        kind = registry.backend_class(target.url)
        if not kind:
            cure = suggest(name, [*known, *registry.plug_in_schemes()])
            raise SpecError(f"{source}: there is no target {name!r}. {cure}")
        inherited = {
            setting: known[other].settings[setting]
            for other, settings in kind.capabilities.inherits.items()
            for setting in settings
            if setting in known[other].settings
        }
        targets.append(target._replace(settings={**inherited, **target.settings}))
    return targets
