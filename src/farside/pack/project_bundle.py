"""All that a job takes along when it does not simply run with its submitter's files and Python."""

from __future__ import annotations

import itertools
import json
import os
import sys
import tempfile
from os.path import dirname, islink, realpath
from typing import NamedTuple

from farside.model.environment import Environment
from farside.model.errors import SpecError
from farside.model.record import Code, Destination
from farside.model.spec import JobSpec, names_dockerfile
from farside.node.runner.project_copy import build_context, outermost
from farside.pack.import_graph import Survey, is_installed
from farside.pack.name_scan import configures_libraries, find_needs
from farside.pack.project import find_declarations, find_project, listing, own_files
from farside.pack.snapshot import OURS, CodeReferences, Frozen, store_manifest
from farside.pack.tree import IGNORE_FILE, Tree, check_size, entry_of, not_excluded
from farside.state import blobs
from farside.state.files import read_bytes, within
from farside.state.home import Home

# A copy takes the place of its folder, and a container could not do without these.
_SYSTEM = ("/", "/bin", "/dev", "/etc", "/lib", "/opt", "/proc", "/usr", "/usr/bin", "/usr/local")
_ALIASES = ".farside-aliases"  # In a copy: links that give editable packages their names.
_LOAD_BY_CONFIG = ("hydra", "jsonargparse", "lightning.pytorch.cli", "pytorch_lightning.cli")
_MOST_LOOKED_AT = 1000  # Entries of the working directory.


def _is_empty(folder: str) -> bool:
    try:
        with os.scandir(folder) as listing:
            return next(listing, None) is None
    except OSError:
        return False


class Preview(NamedTuple):
    environment: Environment | None
    files: dict[str, int]  # Sizes by path.
    notes: list[str]


class ProjectBundle:
    def __init__(
        self, home: Home, cwd: str, references: CodeReferences, spec: JobSpec, to: Destination
    ) -> None:
        self._home, self._cwd, self._references, self._spec, self._to = (
            home,
            cwd,
            references,
            spec,
            to,
        )
        self._project = find_project(cwd)
        self._root = self._project or cwd
        self._survey = Survey(references.path, cwd, self._project)
        # To import from: projects that the job has, and this Python lacks.
        self.roots: list[str] = []
        self._dangling: list[str] = []
        self._credentials: list[str] = []  # The files that were left out as such.
        if to.copied:
            self._survey.follow(references.modules, references.scripts, references.optional_scripts)
        if self._project and any(
            name.startswith(_LOAD_BY_CONFIG) for name in self._survey.installed
        ):
            names = own_files(self._project, listing(self._project))  # They name classes to load.
            configs = [
                f"{self._project}/{name}" for name in names if name.endswith((".yaml", ".yml"))
            ]
            self._survey.follow({}, (), configs)

    def environment(self) -> str | None:
        """The blob that says which packages to install, if any."""
        if not (chosen := self._choose_packages(self._home)):
            return None
        return blobs.put(self._home, json.dumps(chosen._asdict(), sort_keys=True).encode())

    def preview(self) -> Preview:
        """What would travel. Nothing is stored."""
        with tempfile.TemporaryDirectory() as scratch:
            environment = self._choose_packages(Home(scratch))
        if not self._to.copied:
            return Preview(environment, {}, [])
        folders = self._whole_folders()
        files = {path: os.lstat(path).st_size for path in self._single_files(folders)}
        for tree in self._trees(folders):
            files.update(tree.sizes())
        notes = [self._note_on_credentials()] if self._credentials else []
        return Preview(environment, dict(sorted(files.items())), notes)

    def _trees(self, folders: list[str]) -> list[Tree]:
        given = [*self._spec.inputs.values(), self._home.path]
        trees = [Tree(self._home, folder, given) for folder in folders]
        self._credentials = [f"{tree.root}/{name}" for tree in trees for name in tree.left_out]
        check_size(trees, self._root, self._spec.max_project_size)
        return trees

    def _choose_packages(self, home: Home) -> Environment | None:
        """The wheels that no index has are stored in `home`."""
        spec, to, references, survey = self._spec, self._to, self._references, self._survey
        automatic = to.bare and spec.packages is None
        files = self._declarations() if automatic else []
        implied = automatic and (files or survey.installed or survey.own or references.programs)
        if not (implied or spec.packages or references.packages):
            return None
        from farside.pack.environment import Chooser
        from farside.pack.lockfiles import first_declared, from_option

        declared = first_declared(files) if automatic else from_option(spec.packages, self._cwd)
        chooser = Chooser(home, declared, self._root)
        if chooser.roots:
            self.roots = chooser.roots
            survey.search_too(chooser.roots)
        if automatic:
            chooser.add_imports(survey, references.programs, references.words)
        chooser.add(references.packages)
        return chooser.choose(gpu=bool(spec.resources.gpus), linux=to.copied, like_here=to.bare)

    def _declarations(self) -> list[str]:
        """The files that may name the packages, best first. A script's own block stands alone."""
        for script in self._references.scripts:
            if script.endswith(".py") and b"# /// script" in read_bytes(script):
                from farside.pack.lockfiles import script_block

                if script_block(script) is not None:
                    return [script]
        return find_declarations(self._cwd, self._root)

    def frozen(self) -> Frozen:
        """The code, and what it says about a warm start."""
        code, survey = self.code(), self._survey
        modules = frozenset(os.path.basename(path).removesuffix(".py") for path in survey.own)
        notes = [self._note_on(link) for link in self._dangling[:3]]
        if self._credentials:
            notes.append(self._note_on_credentials())
        return Frozen(code, (), modules, any(map(configures_libraries, survey.files)), notes)

    def _note_on_credentials(self) -> str:
        names = [os.path.relpath(path, self._cwd) for path in self._credentials]
        shown = ", ".join(names if len(names) <= 5 else [*names[:5], "…"])
        return (
            f"Left out what looks like credentials: {shown}. To send one, pass it in `inputs`; "
            f"to hear no more of it, list it in {IGNORE_FILE}."
        )

    def _note_on(self, link: str) -> str:
        name, real = os.path.relpath(link, self._cwd), realpath(link)
        fate = f"If the target lacks {real}, it leads nowhere"
        if os.path.isdir(real) and link in self._named_in_outputs():
            fate = "The job starts with an empty folder there, whose files come home through it"
        elif os.path.isdir(real):
            fate = f"If the target lacks {real}, the job has an empty folder there, which is kept"
        return (
            f"The link {name} leads out of the project. {fate}. To send what it has here, "
            f"pass it in `inputs` (--inputs {name})."
        )

    def _empty_folders(self) -> list[str]:
        """Those that a script may count on writing into: git lists no folder for its own sake."""
        named = (os.path.normpath(f"{self._cwd}/{pattern}") for pattern in self._spec.outputs)
        folders = {path for path in named if os.path.isdir(path) and realpath(path) == path}
        with os.scandir(self._cwd) as listing:
            for entry in itertools.islice(listing, _MOST_LOOKED_AT):
                if entry.is_dir(follow_symlinks=False) and _is_empty(entry.path):
                    folders.add(entry.path)
        return sorted(folders - {self._home.path})

    def _links_out(self, trees: list[Tree], folders: list[str]) -> list[str]:
        """The links that lead out of the project, with those that `outputs` names.

        With no project, they are the links to folders that the job's command or code mentions.
        """
        links = [link for tree in trees for link in tree.links()]
        links += filter(islink, self._named_in_outputs())
        if not self._project:
            words = find_needs([], self._references.words, self._references.scripts).words
            paths = (f"{self._cwd}/{name}" for name in words.intersection(os.listdir(self._cwd)))
            links += sorted(path for path in paths if islink(path) and os.path.isdir(path))
        return [link for link in dict.fromkeys(links) if self._leaves(link, folders)]

    def _named_in_outputs(self) -> list[str]:
        firsts = (os.path.normpath(pattern).partition("/")[0] for pattern in self._spec.outputs)
        return [f"{self._cwd}/{first}" for first in firsts]

    def code(self) -> Code:
        """The whole project, and whatever else of the user's the job imports."""
        home, root = self._home, self._root
        if root in _SYSTEM:
            raise SpecError(f"A job cannot have its copy at {root}; submit from a folder of yours.")
        environment = self.environment()  # First, since it may lead to editable packages' files.
        folders = self._whole_folders()
        trees = self._trees(folders)
        in_trees = {f"{t.root}/{name}" for t in trees for name in t.names if name.endswith(".py")}
        singles = {file: entry_of(home, file) for file in self._single_files(folders) - in_trees}
        for name, place in self._survey.aliases.items():
            link = f"{root}/{_ALIASES}/{name.replace('.', '/')}"
            singles[link] = {"link": os.path.relpath(place, dirname(link))}
        self._dangling = self._links_out(trees, folders)
        for link in filter(os.path.isdir, self._dangling):
            singles[link] = {"link": os.readlink(link), "folder": realpath(link)}
        empty = self._empty_folders()
        occasion = [root, singles, empty] if len(trees) == 1 else None
        if not (snapshot := occasion and trees[0].unchanged_since(occasion)):
            entries = {path: entry for tree in trees for path, entry in tree.store().items()}
            snapshot = store_manifest(home, root, {**entries, **singles}, empty)
            for tree in trees:
                tree.remember(occasion, snapshot)
        for path in (home.path, *(folders := self._import_path())):
            if ":" in path:
                raise SpecError(
                    f"{path} cannot be on a job's PYTHONPATH; take the colon out of it."
                )
        return Code(root, snapshot, True, folders, environment, sys.executable)

    def _leaves(self, link: str, folders: list[str]) -> bool:
        """Whether a link leads to something of this machine's that the job will not have."""
        spec, real = self._spec, realpath(link)
        names = (os.path.normpath(f"{self._cwd}/{name}") for name in (*spec.inputs, *spec.mounts))
        given = (
            *folders,
            *self._survey.files,
            *(s.removesuffix(":ro") for s in spec.mounts.values()),
        )
        return (
            os.path.exists(real) and link not in names and not any(within(real, g) for g in given)
        )

    def _whole_folders(self) -> list[str]:
        """A package travels with its data files, and a Dockerfile with what lies beside it."""
        image, survey = self._spec.image or "", self._survey
        context = build_context(image, self._cwd) if names_dockerfile(image) else None
        return outermost(filter(None, [self._project, context, *map(realpath, survey.packages)]))

    def _single_files(self, folders: list[str]) -> set[str]:
        named = [*self._survey.files, *self._references.sources, *filter(islink, self._survey.own)]
        files = {file for each in named for file in (each, realpath(each))}
        files = {file for file in files if not any(within(file, folder) for folder in folders)}
        # What is run, built or imported travels even if git ignores it, as generated code does.
        files |= {*self._references.scripts, *filter(names_dockerfile, [self._spec.image or ""])}
        for folder in folders:
            imported = [file for file in self._survey.imported if within(file, folder)]
            files.update(not_excluded(folder, imported, list(self._spec.inputs.values())))
        return {
            file
            for file in files
            if (os.path.isfile(file) or islink(file))
            and dirname(file) == realpath(dirname(file))
            and not file.startswith(OURS)
        }

    def _import_path(self) -> list[str]:
        references, found = self._references, [dirname(path) for path in self._survey.own]
        given = {entry: realpath(os.path.join(self._cwd, entry)) for entry in references.path}
        told = [given[entry] for entry in references.exported]
        # An editable install of the project itself, whether or not the job was seen to import it.
        told += [realpath(entry) for entry in sys.path[1:] if entry and self._project]
        path = [folder for folder in told if within(folder, self._root) or folder in found]
        path += [folder for folder in found if folder not in given.values()]
        path += [*self.roots, *[f"{self._root}/{_ALIASES}"] * bool(self._survey.aliases)]
        return [folder for folder in dict.fromkeys(path) if not is_installed(folder)]
