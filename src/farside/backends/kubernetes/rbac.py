"""What a user must be allowed to do in a namespace."""

from __future__ import annotations

from farside.backends.kubernetes.api import Api, Json

# By group and resource.
_NEEDED = {
    ("batch", "jobs"): ["create", "list", "patch", "delete"],
    ("", "pods"): ["list", "watch", "patch"],
    ("", "pods/log"): ["get"],
    ("", "pods/exec"): ["get", "create"],
    ("", "secrets"): ["create", "patch", "delete"],
    ("", "events"): ["list"],
    ("", "services"): ["create", "patch"],
}
# Without these a job has no volume, which it needs only where there is no store.
_FOR_VOLUMES = {("", "persistentvolumeclaims"): ["create", "list", "patch", "delete"]}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


def lacking(api: Api) -> list[str]:
    """Each as a verb and a resource."""
    found = []
    for (group, name), verbs in _NEEDED.items():
        resource, _, part = name.partition("/")
        thing = {
            "namespace": api.namespace,
            "group": group,
            "resource": resource,
            "subresource": part,
        }
        for verb in verbs:
            review = {"spec": {"resourceAttributes": {**thing, "verb": verb}}}
            if not api.ask("POST", _REVIEWS, review)["status"]["allowed"]:
                found.append(f"{verb} {name}")
    return found


def role(namespace: str) -> Json:
    rules = [
        {"apiGroups": [g], "resources": [name], "verbs": verbs}
        for (g, name), verbs in {**_NEEDED, **_FOR_VOLUMES}.items()
    ]
    about = {"name": "farside", "namespace": namespace}
    return {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "Role",
        "metadata": about,
        "rules": rules,
    }
