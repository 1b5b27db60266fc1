"""Where state lives, and what a target's name or URL stands for."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from farside.backends import registry
from farside.backends.api import Backend
from farside.backends.settings import UnknownSetting
from farside.config.documents import read_text, read_toml
from farside.config.user_folders import config_folder, state_folder
from farside.model.errors import DiskFull, SpecError, TargetError, Unreachable, suggest
from farside.model.resources import parse_named
from farside.model.spec import OPTIONS, Options, parse_options
from farside.model.text import text
from farside.pack.project import nearest_folder_with
from farside.state.disk_full import is_full
from farside.state.home import Home
from farside.state.stat_cache import Memo

# Matches any pyproject.toml that may have a table for farside. The others are not parsed.
_MENTIONS_FARSIDE = r"tool\.\W*farside|^\s*farside\s*[.=]"


@cache
def _home_at(path: str) -> Home:
    return Home(os.path.realpath(path))


def current_home() -> Home:
    """The state folder: FARSIDE_HOME, or else the platform's usual place for the user's state."""
    path = os.environ.get("FARSIDE_HOME") or state_folder()
    return _home_at(os.path.abspath(os.path.expanduser(path)))


@contextlib.contextmanager
def full_disk_as_unreachable(home: Home) -> Iterator[None]:
    """Raise `Unreachable` if the state folder's disk is full.

    What is fetched from a target is kept there first. So a wait outlasts a full disk as it does a
    lost link.
    """
    try:
        yield
    except OSError as problem:
        if not is_full(problem):
            raise
        raise Unreachable(f"The disk of {home.path} is full; `farside gc` may make room.") from None


def not_stored(home: Home, problem: OSError) -> TargetError:
    """The error for a submit that could not write in the state folder."""
    kind = DiskFull if is_full(problem) else TargetError
    return kind(
        f"The job could not be stored in {home.path}: {problem}. "
        "Make room there, or set FARSIDE_HOME to a folder that you can write to."
    )


def config_path() -> str:
    """The path of the user's config.toml, which need not exist."""
    if os.environ.get("FARSIDE_HOME"):
        return f"{current_home().path}/config.toml"
    return f"{config_folder()}/config.toml"


class Target(NamedTuple):
    """A named place for jobs, as it is configured."""

    name: str
    url: str
    defaults: Options = {}  # For its jobs.
    settings: Mapping[str, object] = {}  # For its backend.
    registry: str | None = None  # Where its images are pushed.

    def backend(self, home: Home) -> Backend[Any]:
        """A new backend for it. Raises `SpecError` for a wrong URL or setting."""
        backend_class = registry.backend_class(self.url)
        if not backend_class:
            schemes = [*registry.BUILT_IN_SCHEMES, *registry.plug_in_schemes()]
            advice = suggest(self.url, schemes)
            raise SpecError(f"There is no kind of target {self.url!r}. {advice}")
        settings = dict(self.settings)
        if self.registry and backend_class.capabilities.takes_registry:
            settings["registry"] = self.registry
        return backend_class(home, self.url, settings)


class _ConfigFile:
    """Reads the targets in one TOML file, and names the line of any mistake.

    `keys` always lead from the top of the file to the value in question.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._text = read_text(path)

    def targets(self, value: object, *keys: str) -> dict[str, Target]:
        """The targets in farside's table: the whole of config.toml, or a part of pyproject.toml."""
        table = self._table(value, *keys)
        is_users_config = not keys
        known = {"targets", "notify"} if is_users_config else {"targets"}  # See notify_urls.py.
        for key in table:
            if key not in known:
                with self._naming_line(*keys, key):
                    raise SpecError(f"There is no setting {key!r}. {suggest(key, ['targets'])}")
        by_name = self._table(table.get("targets", {}), *keys, "targets")
        return {name: self._target(by_name[name], *keys, "targets", name) for name in by_name}

    def _target(self, value: object, *keys: str) -> Target:
        """One target. What its table has beside `url`, `defaults` and `registry` are settings."""
        name = keys[-1]
        settings = dict(self._table(value, *keys))

        advice = "" if "url" in settings else f" Or give {name} a `url`, in lower case."
        url = str(settings.pop("url", name))
        with self._naming_line(*keys, "url", advice=advice):
            Target(name, url).backend(current_home())

        defaults = self._defaults(settings.pop("defaults", {}), *keys, "defaults")
        image_registry = None
        if "registry" in settings:
            with self._naming_line(*keys, "registry"):
                image_registry = parse_named("registry", text, settings.pop("registry"))
        for setting in settings:
            with self._naming_line(*keys, setting):
                _check_setting(Target(name, url), setting, settings[setting])
        return Target(name, url, defaults=defaults, settings=settings, registry=image_registry)

    def _defaults(self, value: object, *keys: str) -> Options:
        defaults: dict[str, Any] = {}
        for option, given in self._table(value, *keys).items():
            with self._naming_line(*keys, option):
                defaults.update(parse_options({option: given}))
        return defaults

    def _table(self, value: object, *keys: str) -> dict[str, Any]:
        """A value that must be a table."""
        with self._naming_line(*keys):
            if not isinstance(value, dict):
                raise SpecError(f"{keys[-1]} must be a table, such as [{'.'.join(keys)}].")
            return value

    @contextlib.contextmanager
    def _naming_line(self, *keys: str, advice: str = "") -> Iterator[None]:
        """Put the file and the line of some keys before a `SpecError`, and `advice` after it."""
        try:
            yield
        except SpecError as problem:
            line = self._line_of(keys)
            raise SpecError(f"{self._path}, line {line}: {problem}{advice}") from None

    def _line_of(self, keys: Sequence[str]) -> int:
        """The number of the line that probably has the last of some keys.

        tomllib keeps no positions, so each key is looked for from the line of the one before.
        """
        position = 0
        for key in keys:
            # The key as a whole word, and not in a comment.
            pattern = re.compile(rf"^[^#\n]*?(?<![\w-])({re.escape(key)})(?![\w-])", re.M)
            line_start = self._text.rfind("\n", 0, position) + 1
            if found := pattern.search(self._text, line_start):
                position = found.start(1)
        return self._text.count("\n", 0, position) + 1


def _check_setting(target: Target, setting: str, value: object) -> None:
    """Have a target's backend check one setting by itself, so that a mistake has one line."""
    try:
        target._replace(settings={setting: value}).backend(current_home())
    except UnknownSetting as problem:
        if setting not in OPTIONS:
            raise
        advice = f"For its jobs, write defaults = {{ {setting} = ... }}."
        raise SpecError(f"{problem} {advice}") from None


def _read_targets(path: str) -> tuple[dict[str, Target], list[str]]:
    """The targets in a config.toml or a pyproject.toml, and the files that they depend on."""
    if os.path.basename(path) != "pyproject.toml":
        return _ConfigFile(path).targets(read_toml(path)), [path]
    table = {}
    if re.search(_MENTIONS_FARSIDE, read_text(path), re.M):
        table = read_toml(path).get("tool", {}).get("farside", {})
    return _ConfigFile(path).targets(table, "farside"), [path]


_targets_in = Memo(_read_targets)


def named_targets() -> dict[str, Target]:
    """All targets by name: the built-in ones, then the project's, then the user's, which win."""
    targets = {scheme: Target(name=scheme, url=scheme) for scheme in registry.BUILT_IN_SCHEMES}
    if project := nearest_folder_with(os.getcwd(), "pyproject.toml"):
        targets.update(_targets_in(f"{project}/pyproject.toml"))
    targets.update(_targets_in(config_path()))
    return targets


def find_targets(on: tuple[str, ...] | None) -> list[Target]:
    """The targets that the option `on` names; without it, that of FARSIDE_ON, or else `local`."""
    known = named_targets()
    if on:
        return [_find_target(name, known, named_by="on") for name in on]
    name = os.environ.get("FARSIDE_ON") or "local"
    return [_find_target(name, known, named_by="FARSIDE_ON")]


def may_be_cached(options: Options) -> bool:
    """Whether a job has the option `cache`, by itself or on any of its possible targets."""
    if "cache" in options:
        return bool(options["cache"])
    return any(target.defaults.get("cache") for target in find_targets(options.get("on")))


def _find_target(name: str, known: Mapping[str, Target], *, named_by: str) -> Target:
    """The target that a name, an alias or a URL stands for, with the settings that it inherits."""
    scheme = registry.ALIASES.get(name, name)
    target = known.get(name) or known.get(scheme) or Target(name=name, url=name)
    backend_class = registry.backend_class(target.url)
    if not backend_class:
        advice = suggest(registry.scheme_of(name), [*known, *registry.plug_in_schemes()])
        if "://" not in name:
            advice += f" For a server of that name, write ssh://{name}."
        raise SpecError(f"{named_by}: there is no target {name!r}. {advice}")

    inherited = {}
    for other, settings in backend_class.capabilities.inherits.items():
        for setting in settings:
            if setting in known[other].settings:
                inherited[setting] = known[other].settings[setting]
    return target._replace(settings={**inherited, **target.settings})
