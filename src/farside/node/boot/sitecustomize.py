"""Makes every Python in a job see the job's CPU count and the project's code as it was at submit.

In a local job it also logs which of the user's files are written. In a GPU job it checks
that PyTorch and JAX can use the card. `debug_hooks.py` has what debugging needs.

A job has this folder first on its PYTHONPATH, so each Python that it starts, of any version and
in any environment, runs this file first. For that reason it imports nothing from farside.
"""

from __future__ import annotations

import _imp
import _io
import io
import marshal
import os
import sys
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, TracebackType
    from typing import Any, BinaryIO, NoReturn

# Set only for a forkserver of scripts, to the module that it runs.
FORKSERVER_VARIABLE = "FARSIDE_FORKSERVER"

_EXIT_REFUSED = 125
_MOST_LOGGED = 10_000  # Paths that one Python logs.
_STAND_IN = "<frozen script>"  # The file name of the one line that starts a frozen script.


def emulate_cpu_count() -> None:
    """Honour PYTHON_CPU_COUNT before Python 3.13, which does so by itself."""
    count = os.environ.get("PYTHON_CPU_COUNT", "")
    if sys.version_info < (3, 13) and count.isdigit():

        def cpu_count() -> int:
            return int(count)

        cpu_count.__module__ = "os"
        cpu_count.__qualname__ = "cpu_count"
        os.cpu_count = cpu_count
        vars(sys.modules["posix"])["cpu_count"] = cpu_count


class FrozenCode:
    """The files of a snapshot, served under the paths that they had."""

    def __init__(self, manifest: str, root: str) -> None:
        import json

        self._blobs = os.path.dirname(manifest)
        self._files: dict[str, dict[str, str]] = {}  # Digests by folder, then by name.
        self._project_paths: dict[str, str] = {}  # The path in the project of each folder seen.
        work = os.environ.get("FARSIDE_WORK")  # The job's own directory has the same files.
        self._work = os.path.realpath(work) if work else ""
        try:
            folders = json.loads(_read_blob(manifest))["folders"]
        except ValueError:
            _exit_damaged(root, manifest)
        for folder, entries in folders.items():
            path = os.path.normpath(os.path.join(root, folder))
            self._files[path] = {
                name: entry["sha256"] for name, entry in entries.items() if "sha256" in entry
            }

    def _folder(self, path: str) -> dict[str, str] | None:
        """The digests of a folder's files by name, or None if the snapshot lacks that folder."""
        if not path.startswith("/"):
            path = os.path.join(os.getcwd(), path)
        if path not in self._project_paths:
            real = os.path.realpath(path)
            if real.startswith(self._work):
                real = real[len(self._work) :]
            self._project_paths[path] = real
        return self._files.get(self._project_paths[path])

    def blob(self, path: object) -> str | None:
        """Where the frozen text of `path` is kept, if it is a file of the project."""
        if not isinstance(path, str) or not path.endswith(".py"):
            return None
        folder, name = os.path.split(path)
        digests = self._folder(folder) or {}
        digest = digests.get(name)
        return f"{self._blobs}/{digest}" if digest else None

    def names_in(self, folder: str) -> list[str]:
        """The names of a folder's frozen files and of its frozen folders."""
        if self._folder(folder) is None:
            return []
        own = self._project_paths[os.path.join(os.getcwd(), folder)]
        inner = [os.path.basename(path) for path in self._files if os.path.dirname(path) == own]
        return [*self._files[own], *inner]

    def code(self, path: str, blob: str) -> CodeType:
        """The compiled code of a frozen file.

        Bytecode is cached by the digest of its source, so it cannot be stale.
        """
        cache = f"{blob}.{sys.implementation.cache_tag}.{sys.flags.optimize}"
        try:
            with open(cache, "rb") as file:
                code: CodeType = marshal.loads(file.read())
            _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
            return code
        except (OSError, EOFError, ValueError):
            pass
        if not is_whole(blob):
            _exit_damaged(path, blob)
        code = compile(_read_blob(blob), path, "exec", dont_inherit=True)
        _cache_bytecode(code, cache)
        return code

    def serve_imports(self) -> None:
        """Patch the standard loader itself, which editable installs and `runpy` also use."""
        get_code = SourceFileLoader.get_code
        open_code = io.open_code
        find_spec = FileFinder.find_spec

        def frozen_get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            blob = self.blob(loader.path)
            return self.code(loader.path, blob) if blob else get_code(loader, name)

        def frozen_open_code(path: str) -> BinaryIO:
            return open_code(self.blob(path) or path)  # type: ignore[return-value]

        def frozen_find_spec(finder: FileFinder, name: str, target: Any = None) -> Any:
            spec = find_spec(finder, name, target)
            if self._folder(finder.path) is None:
                return spec
            # What is on disk stands if it is a compiled module, or is frozen too.
            origin = spec.origin if spec else None
            if origin and (not origin.endswith(".py") or self.blob(origin)):
                return spec
            return self._find_frozen(finder.path, name, spec)

        def find_deleted_folder(path: str) -> FileFinder:
            if self._folder(path) is None:
                raise ImportError(path)
            return FileFinder(path)

        SourceFileLoader.get_code = frozen_get_code  # type: ignore[method-assign,assignment]
        FileFinder.find_spec = frozen_find_spec  # type: ignore[method-assign,assignment]
        io.open_code = frozen_open_code
        _io.open_code = frozen_open_code
        sys.path_hooks.append(find_deleted_folder)

    def _find_frozen(self, folder: str, name: str, on_disk: ModuleSpec | None) -> ModuleSpec | None:
        """The snapshot's package or module, or else what is on disk, or else a namespace."""
        stem = os.path.join(folder, name.rpartition(".")[2])
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if self.blob(path):
                from importlib.util import spec_from_file_location

                return spec_from_file_location(name, path)
        if on_disk or self._folder(stem) is None:
            return on_disk
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = [stem]
        return namespace

    def serve_sources(self) -> None:
        """Patch `tokenize.open`, with which joblib reads the code that its cache is filed under."""
        import tokenize

        def frozen_open(path: Any, mode: str) -> Any:
            return open(self.blob(path) or path, mode)

        tokenize._builtin_open = frozen_open  # type: ignore[attr-defined]

    def serve_tracebacks(self) -> None:
        """Patch `linecache` and the exception hook, so that tracebacks show the frozen lines."""
        import linecache

        update = linecache.updatecache

        def frozen_update(filename: str, module_globals: Any = None) -> list[str]:
            blob = self.blob(filename)
            if not blob:
                return update(filename, module_globals)
            lines = update(blob)
            linecache.cache[filename] = (0, None, lines, filename)  # No time: never checked.
            return lines

        linecache.updatecache = frozen_update
        if sys.excepthook is sys.__excepthook__:
            sys.excepthook = self._print_exception

    def _print_exception(self, kind: Any, error: Any, trace: TracebackType | None) -> None:
        """Print an uncaught exception, by the built-in hook if the files on disk are right.

        That hook reads source lines straight from the disk. Before Python 3.12, only it has hints.
        """
        import re
        import traceback

        text = "".join(traceback.format_exception(kind, error, trace))
        paths = set(re.findall(r'File "(.*)", line', text))
        if with_real_paths(text) == text and not any(map(self._has_changed, paths)):
            sys.__excepthook__(kind, error, trace)
            return
        text = "".join(traceback.format_exception(kind, error, _without_stand_in(trace)))
        print(with_real_paths(text), end="", file=sys.stderr)

    def _has_changed(self, path: str) -> bool:
        """Whether a frozen file has been edited or deleted since the submit."""
        blob = self.blob(path)
        return blob is not None and _contents(blob) != _contents(path)

    def serve_script(self) -> None:
        """If the script of `python SCRIPT` was edited or deleted since submit, run the old one."""
        script = os.path.abspath(sys.argv[0]) if getattr(sys, "argv", None) else ""
        blob = self.blob(script)
        if blob and self._has_changed(script):
            frozen = _FrozenScript(script, self.code(script, blob))
            sys.path_hooks.insert(0, frozen.path_hook)


def _without_stand_in(trace: TracebackType | None) -> TracebackType | None:
    """A traceback less the frames that only started a frozen script, if it has those."""
    rest = trace
    while rest and rest.tb_frame.f_globals.get("__name__") == "runpy":
        rest = rest.tb_next
    if rest and rest.tb_frame.f_code.co_filename == _STAND_IN:
        return rest.tb_next
    return trace


def with_real_paths(traceback: str) -> str:
    """Have a local job's traceback name the user's own files, and not the job's copies."""
    work = os.environ.get("FARSIDE_WORK")
    return traceback.replace(f'File "{work}/', 'File "/') if work else traceback


def _cache_bytecode(code: CodeType, cache: str) -> None:
    """Write a cache file whole, or not at all."""
    draft = f"{cache}.{os.getpid()}"
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            marshal.dump(code, file)
        os.replace(draft, cache)
    except OSError:
        pass


def _read_blob(blob: str) -> bytes:
    """A blob's bytes. One that is missing reads as empty, and so counts as damaged."""
    try:
        with open(blob, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return b""


def is_whole(blob: str) -> bool:
    """Whether a blob has the contents that its name stands for."""
    from hashlib import sha256

    return sha256(_read_blob(blob)).hexdigest() == os.path.basename(blob)


def _exit_damaged(path: str, blob: str) -> NoReturn:
    """End the process for a damaged blob. After an exception Python would go on, with other code.

    The one move both deletes the blob and marks a collection, so that the next submit stores it
    again.
    """
    try:
        print(f"farside: The frozen copy of {path} is damaged; submit it again.", file=sys.stderr)
        state_folder = os.path.dirname(os.path.dirname(blob))
        os.replace(blob, f"{state_folder}/collected")
    finally:
        os._exit(_EXIT_REFUSED)


def _contents(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


class _FrozenScript:
    """The finder and loader with which a script's frozen code runs as `__main__`.

    Python offers its script's path to the path hooks, in case that is a zip file to run. This takes
    the offer, and then puts back all that would tell the run from a plain one.
    """

    def __init__(self, path: str, code: CodeType) -> None:
        self._path = path
        self._code = code

    def path_hook(self, path: str) -> _FrozenScript:
        if os.path.abspath(path) != self._path:
            raise ImportError(path)
        sys.path_hooks.remove(self.path_hook)
        return self

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        if name != "__main__":
            return None
        return ModuleSpec(name, self, origin=self._path)  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("exec(__loader__.restore(globals()))", _STAND_IN, "exec", dont_inherit=True)

    def restore(self, namespace: dict[str, Any]) -> CodeType:
        """Make `sys.path` and the script's globals those of a plain run, and return its code."""
        sys.path_importer_cache.pop(sys.path[0], None)
        sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        loader = SourceFileLoader("__main__", self._path)
        namespace.update(__spec__=None, __package__=None, __cached__=None, __loader__=loader)
        return self._code


def freeze() -> FrozenCode | None:
    """Serve the project's code from the job's snapshot, if the environment names one."""
    manifest = os.environ.get("FARSIDE_CODE")
    if not manifest or os.environ.get("FARSIDE_LIVE_CODE"):  # As in a shell, where it is edited.
        return None
    code = FrozenCode(manifest, os.environ["FARSIDE_CODE_ROOT"])
    code.serve_imports()
    code.serve_sources()
    code.serve_tracebacks()
    return code


def log_writes() -> None:
    """Log each path that this Python opens for writing, or renames to.

    One in the user's project goes in the job's `writes`. One in the job's own directory goes in its
    `opens`, after an "a" if it is appended to and else a "w". A cached job's `cache-opens` has
    both in that form, and its reads are logged too.
    """
    attempt = os.environ.get("FARSIDE_ATTEMPT_DIR")
    if not attempt or "FARSIDE_CODE" not in os.environ or not hasattr(sys, "addaudithook"):
        return
    job = os.path.dirname(attempt)
    real_job = os.path.realpath(job) if os.environ.get("FARSIDE_WORK") else job
    work = f"{real_job}/work/"
    root = os.path.join(os.environ["FARSIDE_CODE_ROOT"], "")
    state_folder = attempt.rsplit("/", 3)[0] + "/"  # The attempt is STATE/jobs/ID/attempt-N.
    logged: dict[str, set[str]] = {}  # Entries, by file.
    is_cached = os.path.exists(f"{job}/cache.json")

    def log(file: str, entry: str) -> None:
        entries = logged.setdefault(file, set())
        if entry in entries or len(entries) >= _MOST_LOGGED:
            return
        entries.add(entry)
        descriptor = os.open(f"{job}/{file}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as stream:
            stream.write(os.fsencode(entry) + b"\0")

    def note_write(path: Any, mode: str = "w") -> None:
        try:
            if isinstance(path, str) and path.startswith(attempt):  # Such as its result.
                return
            path = os.path.abspath(os.fsdecode(path))
            if path.startswith(work):
                path = f"/{path[len(work) :]}"
                log("opens", mode + path)
            elif path.startswith(root) and not path.startswith(state_folder):
                log("writes", path)
            else:
                return
            if is_cached:
                log("cache-opens", mode + path)
        except Exception:  # A descriptor, a full disk or Python's exit must not fail the caller.
            pass

    writing = os.O_WRONLY | os.O_RDWR

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            flags = arguments[2]
            if flags & writing:
                note_write(arguments[0], "a" if flags & os.O_APPEND else "w")
        elif event == "os.rename":
            destination = arguments[1]
            note_write(destination)

    sys.addaudithook(hook)
    if is_cached:
        sys.addaudithook(_load_sibling("read_log").ReadLog(job, root, work).on_event)


def _load_sibling(name: str) -> Any:
    """Run a module of this folder, and leave no trace of it in `sys.modules`."""
    module = type(sys)(f"farside_{name}")
    module.__file__ = os.path.join(os.path.dirname(__file__), f"{name}.py")
    SourceFileLoader(module.__name__, module.__file__).exec_module(module)
    return module


def check_gpu() -> None:
    """In a job that has a GPU, have `gpu_check.py` watch the libraries that may fail to use it."""
    if not os.environ.get("FARSIDE_GPUS") or os.environ.get("FARSIDE_GPU_CHECK") == "0":
        return
    _load_sibling("gpu_check").install()


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    emulate_cpu_count()
    if forkserver := os.environ.pop(FORKSERVER_VARIABLE, None):  # Each of its jobs does the rest.
        _load_sibling("forkserver_hook").install(root=here.rsplit("/", 3)[0], module=forkserver)
    else:
        if code := freeze():
            code.serve_script()
        log_writes()
        check_gpu()
        _load_sibling("debug_hooks").install()
    # Run the sitecustomize that this one hid, if there is one.
    ours = sys.modules.pop(__name__)
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as error:
        sys.modules[__name__] = ours
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    _start()
