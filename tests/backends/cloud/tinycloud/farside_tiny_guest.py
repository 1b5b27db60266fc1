"""The part of the plug-in for Tiny that runs on a rented machine."""

import json
import urllib.request


class TinyGuest:
    def __init__(self, settings):
        self.endpoint = settings["endpoint"]

    def ask(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.endpoint}/self/{path}", timeout=30) as reply:
            return json.load(reply)

    def preempted(self):
        try:
            return self.ask("notice")
        except OSError:
            return False

    def secret(self, name):
        return self.ask(f"secrets/{name}")

    def end(self):
        self.ask("delete")
