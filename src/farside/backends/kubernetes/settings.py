"""A Kubernetes target's settings, and its URL."""

from __future__ import annotations

import json
import re
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from farside.backends.settings import Parsers, parse_settings, shell_lines, store_url, words
from farside.model.errors import SpecError, suggest
from farside.model.resources import parse_range
from farside.model.spec import parse_count, parse_truth
from farside.model.text import text
from farside.model.units import parse_cpus, parse_duration, parse_size

_NAME = r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"


def _name(value: object) -> str:
    if not re.fullmatch(_NAME, text(value)):
        raise ValueError("is not a name that Kubernetes allows: lower case, digits and dashes")
    return str(value)


def _queue(value: object) -> str:
    if len(name := _name(value)) > 63:
        raise ValueError("is longer than the 63 characters that a label can hold")
    return name


def _pairs(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        if not all("=" in word for word in words(value)):
            raise ValueError("must be a table, or be written NAME=VALUE")
        value = dict(word.split("=", 1) for word in words(value))
    return {name: str(v).lower() if isinstance(v, bool) else str(v) for name, v in value.items()}


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        for choice in choices:
            if choice.lower() == str(value).lower():
                return choice
        raise ValueError(f"must be one of {', '.join(choices)}")

    return parse


class Connection(NamedTuple):
    url: str
    secret: str | None = None  # The cluster's, with its credentials.
    endpoint: str | None = None
    region: str | None = None

    @property
    def full_url(self) -> str:
        way = {name: v for name in ("endpoint", "region") if (v := getattr(self, name))}
        return self.url + f"?{urllib.parse.urlencode(way, safe=':/')}" * bool(way)


def _connections(value: object) -> dict[str, Connection]:
    parsers: Parsers = {"url": store_url, "secret": _name, "endpoint": text, "region": text}
    if not isinstance(value, Mapping) or not all(
        isinstance(each, Mapping) and "url" in each for each in value.values()
    ):
        raise ValueError("must be a table of tables, each with a `url`")
    return {n: Connection(**parse_settings("A connection", parsers, v)) for n, v in value.items()}


def _env_from(value: object) -> dict[str, str]:
    """Each source, by the variable that it sets; a whole one stands for itself."""
    pairs = value.items() if isinstance(value, Mapping) else map(_variable, words(value))
    sources = {name: text(source) for name, source in pairs}
    for name, source in sources.items():
        if not re.fullmatch(
            rf"(secret|configmap)://{_NAME}" + r"/[\w.-]+" * (name != source), source
        ):
            raise ValueError("must name secret://NAME, configmap://NAME or VAR=secret://NAME/KEY")
    return sources


def _variable(word: str) -> tuple[str, str]:
    name, _, source = word.rpartition("=")
    return name or source, source


def _pod(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if not (callable(value) or isinstance(value, Mapping) or re.fullmatch(r"\S+:\S+", str(value))):
        raise ValueError("must be a patch of the pod, or a function such as module:name")
    return value


def _volume(value: object) -> int:
    """A size, or 0 for none."""
    return 0 if str(value).lower() in ("false", "no", "off") else parse_size(value)


# Those that a job's `kubernetes` option can also set.
OF_A_JOB: Parsers = {
    "service_account": _name,
    "node_selector": _pairs,
    "priority_class": _name,
    "queue": _queue,
    "pull_policy": _one_of("Always", "IfNotPresent", "Never"),
    "pull_secrets": lambda value: list(map(_name, words(value))),
    "env_from": _env_from,
    "log_level": _one_of("DEBUG", "INFO", "WARNING", "ERROR"),
    "user": parse_count,
    "fs_group": parse_truth,
    "init_cpus": lambda value: parse_range(value, parse_cpus),
    "init_memory": lambda value: parse_range(value, parse_size),
    "autoscaling": parse_truth,
    "tpu_software": text,
    "ttl": parse_duration,
    "grace": lambda value: parse_duration(value, zero=True),
    "volume": _volume,
    "pod": _pod,
}
_OF_A_TARGET: Parsers = {
    **OF_A_JOB,
    "kubeconfig": text,
    "store": lambda value: store_url(value) if "://" in text(value) else value,
    "send_credentials": parse_truth,
    "connections": _connections,
    "registry": text,
    "python": text,
    "setup": shell_lines,
}
Settings = Mapping[str, Any]


def parse_target(url: str, settings: Mapping[str, object]) -> tuple[str, dict[str, Any]]:
    """What names its context and namespace, and its settings with any that the URL holds."""
    place, _, query = url.partition("://")[2].partition("?")
    given = {**dict(urllib.parse.parse_qsl(query)), **settings}
    return place, parse_settings("A k8s target", _OF_A_TARGET, given)


def connection(settings: Settings, name: str) -> Connection:
    if name not in (known := settings.get("connections", {})):
        cure = suggest(name, known) if known else "Define it in the target's `connections`."
        raise SpecError(f"The target has no connection {name!r}. {cure}")
    return known[name]  # type: ignore[no-any-return]


def store_of(settings: Settings) -> Connection | None:
    if not (store := settings.get("store")):
        return None
    return Connection(store) if "://" in store else connection(settings, store)


def sends_login(settings: Settings) -> bool:
    """Whether pods are given the submitter's own AWS credentials for the store."""
    store = store_of(settings)
    is_in_s3 = store is not None and store.url.startswith("s3:")
    return is_in_s3 and bool(settings.get("send_credentials"))


def check_store_login(settings: Settings) -> None:
    """Refuse an S3 store that pods have no credentials for."""
    store = store_of(settings)
    if not store or not store.url.startswith("s3:"):
        return
    if not (store.secret or "service_account" in settings or sends_login(settings)):
        raise SpecError(
            f"Pods have no credentials for the store {store.url}. Name a `service_account` that "
            "may use it (`default`, if the nodes' role may), or make the store a connection with "
            "a `secret`. Or set the target's `send_credentials = true` to put your own AWS keys "
            "in a Secret, where whoever can create pods in the namespace can read them."
        )


def job_url(context: str, namespace: str, **way: object) -> str:
    query = urllib.parse.urlencode(
        {n: value for n, value in way.items() if value is not None}, safe=":/"
    )
    return f"k8s://{urllib.parse.quote(context, safe=':@')}/{namespace}" + f"?{query}" * bool(query)
