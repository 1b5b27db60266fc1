"""Reads the files that the programs write, less what differs between two plain runs.

That is dates, durations, the host's name, process ids and the project's own path.
"""

import contextlib
import io
import json
import pickle
import pkgutil
import re
import sqlite3
import zipfile

# Each pattern, and what stands for it in names and in text.
VARYING = {
    r"/[\w./\-\[\]]*/project\b": "PROJECT",
    r"\d{4}-\d\d-\d\d[/ ]\d\d[-:]\d\d[-:]\d\d(,\d+)?": "TIME",
    r"(?<=events\.out\.tfevents\.).*": "TIME.HOST.PID",
    r"(?<=__main__-)[\w\-%.]*-project(?=-main)": "PROJECT",  # joblib names a cache by its script.
}
TIMINGS = {"duration", "time"}


def steady(text):
    for pattern, name in VARYING.items():
        text = re.sub(pattern, name, text)
    return text


def contents_of(project):
    """The content of each file in a folder, by its path."""
    contents = {}
    for path in sorted(project.rglob("*")):
        relative = path.relative_to(project)
        if {".git", "__pycache__", ".farsideignore"}.intersection(relative.parts):
            continue
        if path.is_dir():
            continue
        name = steady(str(relative))
        while name in contents:
            name += " again"
        contents[name] = content_of(path)
    return contents


def content_of(path):
    if path.is_symlink():
        return f"a link to {steady(str(path.readlink()))}"
    if "tfevents" in path.name:
        return scalars_of(path)
    if path.suffix in (".pt", ".pth", ".ckpt", ".bin", ".pkl") and zipfile.is_zipfile(path):
        return checkpoint_of(path)
    if path.suffix == ".pkl":
        return plain_data(Reader(io.BytesIO(path.read_bytes())).load())
    if path.suffix == ".db":
        return rows_of(path)
    if path.name == "metadata.json":  # joblib's, beside a cached result.
        fields = json.loads(path.read_text())
        return {name: value for name, value in fields.items() if name not in TIMINGS}
    try:
        return steady(path.read_text())
    except UnicodeDecodeError:
        return path.read_bytes()


def scalars_of(path):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    return [
        (event.step, value.tag, value.simple_value)
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
    ]


def rows_of(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return [re.sub(r"TIME\.\d+", "TIME", steady(line)) for line in database.iterdump()]


def checkpoint_of(path):
    """What `torch.save` wrote: its objects, and the bytes of each tensor."""
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    tensors = {name: data for name, data in members.items() if name.startswith("data/")}
    return plain_data(Reader(io.BytesIO(members["data.pkl"])).load()), tensors


class Record:
    """Stands for an object in a pickle, and keeps all that the pickle says of it."""

    def __new__(cls, *arguments):
        record = super().__new__(cls)
        record.parts = [cls.__name__, *arguments]
        return record

    def __setstate__(self, state):
        self.parts.append(state)

    def __setitem__(self, key, value):
        self.parts.append((key, value))

    def append(self, value):
        self.parts.append(value)


def enum_member(record_class, name):
    """Python 3.11.2 pickles a member by name, and later versions by value."""
    member = pkgutil.resolve_name(record_class.__name__)[name]
    return record_class(member.value)


class Reader(pickle.Unpickler):
    """Reads a pickle without its classes. Equal objects need not be pickled as equal bytes."""

    def find_class(self, module, name):
        if name == "getattr":
            return enum_member
        return type(f"{module}.{name}", (Record,), {})

    def persistent_load(self, key):
        return key


def plain_data(value):
    if isinstance(value, Record):
        return plain_data(value.parts)
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, dict):
        return plain_data(list(value.items()))
    if isinstance(value, (list, tuple)):
        return [plain_data(part) for part in value]
    if isinstance(value, str):
        return steady(value)
    return value
