import json
from importlib.resources import files


def load():
    return json.loads(files("forest").joinpath("settings.json").read_text())
