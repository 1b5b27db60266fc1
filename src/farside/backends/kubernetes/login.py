"""Finds the kubeconfig, and has Kubernetes' own library read it and log in."""

from __future__ import annotations

import os
import re
import threading
import urllib.parse
from collections.abc import Collection
from typing import Any

from farside.backends.kubernetes.node.contract import SERVICE_ACCOUNT_FOLDER
from farside.model.errors import SpecError, TargetError, missing_extra, suggest
from farside.model.wrong_clock import clock_outage

_MOST_CONNECTIONS = 64


def kubeconfig_paths(setting: str | None) -> str | None:
    """The kubeconfig files, as absolute paths so that another shell finds them.

    None if there are none and this is a pod, whose service account will do.
    """
    search_path = setting or os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [
        os.path.abspath(os.path.expanduser(path)) for path in search_path.split(os.pathsep) if path
    ]
    if any(os.path.exists(path) for path in paths):
        return os.pathsep.join(paths)
    if setting or not os.path.exists(f"{SERVICE_ACCOUNT_FOLDER}/token"):
        raise TargetError(
            f"There is no kubeconfig at {paths[0]}; get one from the cluster's administrator, or "
            "name it in KUBECONFIG or the target's `kubeconfig`."
        )
    return None


class Login:
    """The credentials for one namespace, and a pool of connections that present them.

    `place` is nothing, CONTEXT, CONTEXT/NAMESPACE or /NAMESPACE.
    """

    def __init__(self, kubeconfig: str | None, place: str) -> None:
        try:
            import kubernetes
        except ImportError:
            raise SpecError(missing_extra("kubernetes", "A k8s target")) from None
        self._library: Any = kubernetes
        self._kubeconfig = kubeconfig
        self._lock = threading.Lock()
        try:
            self.context, self.namespace = self._locate(urllib.parse.unquote(place))
            self._log_in()
        except SpecError:
            raise
        except Exception as problem:  # Those of YAML, of base64 and of the library's own checks.
            cause = " ".join(str(problem).split()).rstrip(".")
            if outage := clock_outage("the cluster's login service", cause):
                raise outage from problem
            raise TargetError(f"The kubeconfig {kubeconfig} cannot be used: {cause}.") from problem

    def _locate(self, place: str) -> tuple[str, str]:
        """The context and the namespace that a place stands for."""
        if not self._kubeconfig:
            with open(f"{SERVICE_ACCOUNT_FOLDER}/namespace") as file:
                return "", place.partition("/")[2] or file.read()

        merged = self._library.config.kube_config.KubeConfigMerger(self._kubeconfig)
        namespace_by_context = {
            entry["name"]: entry["context"].safe_get("namespace")
            for entry in merged.config["contexts"].value
        }
        if place in namespace_by_context or "/" not in place:  # A context's name may have slashes.
            context = place
            namespace = ""
        else:
            context, _, namespace = place.rpartition("/")
        context = context or _current_context(merged.config_files.values())

        if context not in namespace_by_context:
            hint = suggest(context, namespace_by_context)
            raise SpecError(f"The kubeconfig has no context {context!r}. {hint}")
        if not re.fullmatch(r"[-a-z0-9]{0,63}", namespace):
            raise SpecError(f"{namespace!r} is not the name of a namespace.")
        return context, namespace or namespace_by_context[context] or "default"

    def _log_in(self) -> None:
        configuration = self._library.client.Configuration()
        if self._kubeconfig:
            self._library.config.load_kube_config(self._kubeconfig, self.context, configuration)
        else:
            self._library.config.load_incluster_config(configuration)
        configuration.connection_pool_maxsize = _MOST_CONNECTIONS
        configuration.retries = False
        self.configuration = configuration
        self.pool = self._library.client.ApiClient(configuration).rest_client.pool_manager

    def auth_headers(self, *, log_in_again: bool = False) -> dict[str, str]:
        """The headers with the credentials. Any that are about to expire are renewed on the way."""
        with self._lock:
            if log_in_again:
                self._log_in()
            token = self.configuration.auth_settings().get("BearerToken", {}).get("value")
        return {"authorization": token} if token else {}


def _current_context(config_files: Collection[dict[str, Any]]) -> str:
    """The first file to name a current context wins, as with kubectl."""
    for config in config_files:
        if context := config.get("current-context"):
            return str(context)
    return ""
