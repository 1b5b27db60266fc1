"""A plug-in for Tiny, a made-up cloud with a small JSON API. It uses only public names."""

import json
import urllib.error
import urllib.request

from farside_tiny_guest import TinyGuest

from farside.plugins.cloud import (
    Instance,
    MachineType,
    Provider,
    Shortage,
    TargetError,
    Unreachable,
    cached_catalog,
    text,
)

GIB = 2**30
SOLD_OUT = 409


class Tiny(Provider):
    """The least that a provider can be. Its location is a region."""

    title = "Tiny"
    SETTINGS = {"endpoint": text, "flavour": text}

    def call(self, action, **parameters):
        url = f"{self.settings['endpoint']}/{action}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(url, json.dumps(parameters).encode(), timeout=30) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as refusal:
            if refusal.code == SOLD_OUT:
                raise Shortage("Tiny has sold out.") from refusal
            raise TargetError(f"Tiny refused {action} ({refusal}).") from refusal
        except OSError as error:
            raise Unreachable(f"Tiny did not answer {action} ({error}).") from error

    def catalog(self, cache):
        return cached_catalog(cache, self.title, [self.location], self.machine_types)

    def machine_types(self):
        for size in self.call("sizes"):
            yield MachineType(
                name=size["name"],
                kind="",
                region=self.location,
                zones=(),
                prices=(size["price"], size["spot_price"]),
                cpus=size["cpus"],
                memory=size["gib"] * GIB,
            )

    def launch(self, request):
        self.call(
            "create",
            name=request.name,
            region=request.region,
            size=request.type,
            spot=request.spot,
            flavour=self.settings.get("flavour", "plain"),
            tags=dict(request.labels),
            script=request.script,
        )

    def instances(self, labels):
        return [
            Instance(
                name=server["name"],
                zone=server["region"],
                type=server["size"],
                state="running",
                labels=server["tags"],
                launched=server["created"],
            )
            for server in self.call("list", tags=dict(labels))
            if "farside" in server["tags"]
        ]

    def destroy(self, instance):
        self.call("delete", name=instance.name)


class TinyPro(Tiny):
    """The same cloud with secrets, notices of preemption, and machines that delete themselves."""

    guest = TinyGuest
    has_secret_store = True

    @property
    def guest_settings(self):
        return {"endpoint": self.settings["endpoint"]}

    def put_secret(self, name, value):
        self.call("put-secret", name=name, value=value)

    def delete_secret(self, name):
        self.call("delete-secret", name=name)
