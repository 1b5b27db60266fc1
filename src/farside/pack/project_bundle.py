"""All that a job takes along when it does not simply run with its submitter's files and Python."""

from __future__ import annotations

import itertools
import json
import os
import stat
import sys
from os.path import dirname, islink, realpath
from typing import NamedTuple

from farside.model.environment import Environment
from farside.model.errors import SpecError
from farside.model.option_parsers import names_dockerfile
from farside.model.record import Code, Destination
from farside.model.spec import JobSpec
from farside.node.runner.project_copy import build_context, outermost
from farside.pack.ignore_file import IGNORE_FILE, not_excluded
from farside.pack.import_graph import ImportGraph, is_library_folder
from farside.pack.name_scan import configures_libraries, find_needs
from farside.pack.project import file_listing, find_declarations, find_project, own_files
from farside.pack.snapshot import FARSIDE_FOLDER, CodeReferences, PackedCode, store_manifest
from farside.pack.tree import ManifestEntry, Tree, check_size, store_file
from farside.state import blobs
from farside.state.files import read_bytes, within
from farside.state.home import Home

# A copy takes the place of its folder, and a container could not do without these.
_SYSTEM = ("/", "/bin", "/dev", "/etc", "/lib", "/opt", "/proc", "/usr", "/usr/bin", "/usr/local")
_ALIASES = ".farside-aliases"  # In a copy: links that give editable packages their names.
# The libraries whose YAML configs name classes to load.
_LOAD_BY_CONFIG = ("hydra", "jsonargparse", "lightning.pytorch.cli", "pytorch_lightning.cli")
_MOST_LOOKED_AT = 1000  # Entries of the working directory.
_MOST_LINKS_NOTED = 3
_MOST_CREDENTIALS_NAMED = 5


class BundlePreview(NamedTuple):
    """What would travel with a job."""

    environment: Environment | None
    files: dict[str, int]  # Sizes by path.
    notes: list[str]


class ProjectBundle:
    """Chooses and stores the files and packages of one job."""

    def __init__(
        self, home: Home, cwd: str, references: CodeReferences, spec: JobSpec, to: Destination
    ) -> None:
        self._home = home
        self._cwd = cwd
        self._references = references
        self._spec = spec
        self._destination = to
        self._project = find_project(cwd)
        if not self._project and references.is_open_ended and _is_a_folder_for_work(cwd):
            self._project = cwd
        self._root = self._project or cwd
        self._graph = ImportGraph(references.path, cwd, self._project)
        # To import from: projects that the job has, and this Python lacks.
        self.roots: list[str] = []
        self._outward_links: list[str] = []
        self._credentials: list[str] = []  # The files that were left out as such.
        if to.copied:
            self._graph.follow(references.modules, references.scripts, references.optional_scripts)
            if references.is_open_ended:
                self._follow_all((".py", ".ipynb"))
            self._follow_configs()

    def _follow_all(self, suffixes: tuple[str, ...]) -> None:
        """Follow all of the project's files of some kinds, as ones that may be run."""
        if self._project:
            names = own_files(self._project, file_listing(self._project))
            paths = [f"{self._project}/{name}" for name in names if name.endswith(suffixes)]
            self._graph.follow({}, optional=paths)

    def _follow_configs(self) -> None:
        """Follow the classes that YAML files name, if the job has a library that loads those."""
        modules = self._graph.installed_modules
        if any(name.startswith(_LOAD_BY_CONFIG) for name in modules):
            self._follow_all((".yaml", ".yml"))

    def frozen(self) -> PackedCode:
        """The code, with what it says about a warm start and the notes for the user."""
        code = self.code()
        graph = self._graph
        modules = [os.path.basename(path).removesuffix(".py") for path in graph.own_modules]
        notes = [self._note_on_link(link) for link in self._outward_links[:_MOST_LINKS_NOTED]]
        if self._credentials:
            notes.append(self._note_on_credentials())
        return PackedCode(
            code,
            modules=frozenset(modules),
            configures_libraries=any(configures_libraries(file) for file in graph.files),
            notes=notes,
        )

    def code(self) -> Code:
        """Store the whole project, and whatever else of the user's the job imports."""
        root = self._root
        if root in _SYSTEM:
            raise SpecError(f"A job cannot have its copy at {root}; submit from a folder of yours.")
        environment = self.environment()  # First, since it may lead to editable packages' files.
        snapshot = self._store_snapshot()
        import_path = self._import_path()
        for path in (self._home.path, *import_path):
            if ":" in path:
                raise SpecError(
                    f"{path} cannot be on a job's PYTHONPATH; take the colon out of it."
                )
        return Code(
            root=root,
            snapshot=snapshot,
            copied=True,
            path=import_path,
            environment=environment,
            python=sys.executable,
            is_open_ended=self._references.is_open_ended,
        )

    def environment(self) -> str | None:
        """Store which packages to install, and return that blob. None if there are none."""
        chosen = self._choose_packages(self._home)
        if not chosen:
            return None
        return blobs.put(self._home, json.dumps(chosen._asdict(), sort_keys=True).encode())

    def preview(self) -> BundlePreview:
        """What would travel. Nothing is stored."""
        import tempfile

        with tempfile.TemporaryDirectory() as scratch:
            environment = self._choose_packages(Home(scratch))
        if not self._destination.copied:
            return BundlePreview(environment, files={}, notes=[])
        folders = self._whole_folders()
        sizes = {path: os.lstat(path).st_size for path in self._single_files(folders)}
        for tree in self._list_trees(folders):
            sizes.update(tree.sizes())
        notes = [self._note_on_credentials()] if self._credentials else []
        return BundlePreview(environment, files=dict(sorted(sizes.items())), notes=notes)

    def _choose_packages(self, home: Home) -> Environment | None:
        """The job's environment, if it needs one. Wheels that no index has are stored in `home`."""
        spec = self._spec
        references = self._references
        graph = self._graph
        is_automatic = self._destination.bare and spec.packages is None
        files = self._declaration_files() if is_automatic else []
        has_clues = files or graph.installed_modules or graph.own_modules or references.programs
        has_named_packages = spec.packages or references.packages or references.optional_packages
        if not (has_named_packages or (is_automatic and has_clues)):
            return None
        from farside.pack.environment import PackageChooser
        from farside.pack.lockfiles import first_declared, read_packages_option

        declared = (
            first_declared(files)
            if is_automatic
            else read_packages_option(spec.packages, self._cwd)
        )
        chooser = PackageChooser(home, declared, self._root)
        if chooser.roots:
            self.roots = chooser.roots
            graph.add_to_path(chooser.roots)
        if is_automatic:
            chooser.add_imports(graph, references.programs, references.words)
        chooser.require(references.packages)
        chooser.offer(references.optional_packages)
        return chooser.choose(
            gpu=bool(spec.resources.gpus),
            gpu_models=[request.model for request in spec.resources.gpus],
            linux=self._destination.copied,
            like_here=self._destination.bare,
        )

    def _declaration_files(self) -> list[str]:
        """The files that may name the packages, best first. A script's own block stands alone."""
        for script in self._references.scripts:
            if script.endswith(".py") and b"# /// script" in read_bytes(script):
                from farside.pack.lockfiles import script_block

                if script_block(script) is not None:
                    return [script]
        return find_declarations(self._cwd, self._root)

    def _store_snapshot(self) -> str:
        """Store the files and their manifest, and return the manifest's blob."""
        folders = self._whole_folders()
        trees = self._list_trees(folders)
        single_entries = self._store_single_files(trees, folders)
        single_entries.update(self._alias_entries())
        self._outward_links = self._find_outward_links(trees, folders)
        for link in self._outward_links:
            if os.path.isdir(link):
                single_entries[link] = {"link": os.readlink(link), "folder": realpath(link)}
        empty_folders = self._empty_folders()

        # A lone tree can tell that the last snapshot still holds, given all else that is in it.
        other_contents = None
        if len(trees) == 1:
            other_contents = [self._root, single_entries, empty_folders]
            if snapshot := trees[0].unchanged_snapshot(other_contents):
                return snapshot

        entries = {}
        for tree in trees:
            entries.update(tree.store())
        entries.update(single_entries)
        snapshot = store_manifest(self._home, self._root, entries, empty_folders)
        for tree in trees:
            tree.remember(other_contents, snapshot)
        return snapshot

    def _whole_folders(self) -> list[str]:
        """The folders that travel with all their files.

        A package travels with its data files, and a Dockerfile with what lies beside it.
        """
        folders = []
        if self._project:
            folders.append(self._project)
        if dockerfile := self._dockerfile():
            folders.append(build_context(dockerfile, self._cwd))
        folders += [realpath(package) for package in self._graph.packages]
        return outermost(folder for folder in folders if folder)

    def _dockerfile(self) -> str | None:
        image = self._spec.image or ""
        return image if names_dockerfile(image) else None

    def _list_trees(self, folders: list[str]) -> list[Tree]:
        """List some folders' files, and note the credentials. Raises if they are too large."""
        excluded = [*self._spec.inputs.values(), self._home.path]
        trees = [Tree(self._home, folder, excluded) for folder in folders]
        self._credentials = [f"{tree.root}/{name}" for tree in trees for name in tree.left_out]
        check_size(trees, self._root, self._spec.max_project_size)
        return trees

    def _single_files(self, folders: list[str]) -> set[str]:
        """The files that travel for their own sake, apart from the whole `folders`."""
        graph = self._graph
        linked_modules = [path for path in graph.own_modules if islink(path)]
        named = {*graph.files, *self._references.sources, *linked_modules}
        named |= {realpath(path) for path in named}
        files = {path for path in named if not any(within(path, folder) for folder in folders)}

        # What is run, built or imported travels even if git ignores it, as generated code does.
        files.update(self._references.scripts)
        if dockerfile := self._dockerfile():
            files.add(dockerfile)
        inputs = list(self._spec.inputs.values())
        for folder in folders:
            imported = [path for path in graph.imported_files if within(path, folder)]
            files.update(not_excluded(folder, imported, inputs))
        return {path for path in files if _can_travel_alone(path)}

    def _store_single_files(
        self, trees: list[Tree], folders: list[str]
    ) -> dict[str, ManifestEntry]:
        modules_in_trees = {
            f"{tree.root}/{name}" for tree in trees for name in tree.names if name.endswith(".py")
        }
        paths = self._single_files(folders) - modules_in_trees
        return {path: store_file(self._home, path) for path in paths}

    def _alias_entries(self) -> dict[str, ManifestEntry]:
        entries = {}
        for package, folder in self._graph.aliases.items():
            link = f"{self._root}/{_ALIASES}/{package.replace('.', '/')}"
            entries[link] = {"link": os.path.relpath(folder, dirname(link))}
        return entries

    def _empty_folders(self) -> list[str]:
        """The folders that a script may count on writing into: git lists none for its own sake."""
        outputs = [os.path.normpath(f"{self._cwd}/{pattern}") for pattern in self._spec.outputs]
        folders = {path for path in outputs if os.path.isdir(path) and realpath(path) == path}
        with os.scandir(self._cwd) as entries:
            for entry in itertools.islice(entries, _MOST_LOOKED_AT):
                if entry.is_dir(follow_symlinks=False) and _is_empty(entry.path):
                    folders.add(entry.path)
        return sorted(folders - {self._home.path})

    def _find_outward_links(self, trees: list[Tree], folders: list[str]) -> list[str]:
        """The links that lead out of the project, with those that `outputs` names.

        With no project, they are the links to folders that the job's command or code mentions.
        """
        links = [link for tree in trees for link in tree.links()]
        links += [path for path in self._tops_of_outputs() if islink(path)]
        if not self._project:
            words = find_needs([], self._references.words, self._references.scripts).words
            paths = [f"{self._cwd}/{name}" for name in words.intersection(os.listdir(self._cwd))]
            links += sorted(path for path in paths if islink(path) and os.path.isdir(path))
        return [link for link in dict.fromkeys(links) if self._leads_out(link, folders)]

    def _tops_of_outputs(self) -> list[str]:
        """The paths in the working directory that the patterns of `outputs` begin with."""
        names = [os.path.normpath(pattern).partition("/")[0] for pattern in self._spec.outputs]
        return [f"{self._cwd}/{name}" for name in names]

    def _leads_out(self, link: str, folders: list[str]) -> bool:
        """Whether a link leads to something of this machine's that the job will not have."""
        spec = self._spec
        target = realpath(link)
        if not os.path.exists(target):
            return False
        for name in (*spec.inputs, *spec.mounts):  # One of these may take the link's place.
            if link == os.path.normpath(f"{self._cwd}/{name}"):
                return False
        mounted = [source.removesuffix(":ro") for source in spec.mounts.values()]
        return not any(within(target, path) for path in (*folders, *self._graph.files, *mounted))

    def _import_path(self) -> list[str]:
        """The folders that the job's Python must be told to import from."""
        references = self._references
        real_paths = {entry: realpath(os.path.join(self._cwd, entry)) for entry in references.path}
        imported_from = [dirname(module) for module in self._graph.own_modules]

        candidates = [real_paths[entry] for entry in references.exported]
        if self._project:
            # An editable install of the project, whether or not the job was seen to import it.
            candidates += [realpath(entry) for entry in sys.path[1:] if entry]
        path = [
            folder for folder in candidates if within(folder, self._root) or folder in imported_from
        ]
        path += [folder for folder in imported_from if folder not in real_paths.values()]
        path += self.roots
        if self._graph.aliases:
            path.append(f"{self._root}/{_ALIASES}")
        return [folder for folder in dict.fromkeys(path) if not is_library_folder(folder)]

    def _note_on_credentials(self) -> str:
        names = [os.path.relpath(path, self._cwd) for path in self._credentials]
        if len(names) > _MOST_CREDENTIALS_NAMED:
            names = [*names[:_MOST_CREDENTIALS_NAMED], "…"]
        return (
            f"Left out what looks like credentials: {', '.join(names)}. To send one, pass it in "
            f"`inputs`; to hear no more of it, list it in {IGNORE_FILE}."
        )

    def _note_on_link(self, link: str) -> str:
        name = os.path.relpath(link, self._cwd)
        real = realpath(link)
        if not os.path.isdir(real):
            effect = f"If the target lacks {real}, it leads nowhere"
        elif link in self._tops_of_outputs():
            effect = "The job starts with an empty folder there, whose files come home through it"
        else:
            effect = f"If the target lacks {real}, the job has an empty folder there, which is kept"
        return (
            f"The link {name} leads out of the project. {effect}. To send what it has here, "
            f"pass it in `inputs` (--inputs {name})."
        )


def _is_a_folder_for_work(folder: str) -> bool:
    """Whether a folder can stand in for a project: the user's own, but not their home or /tmp."""
    status = os.stat(folder)
    is_own = status.st_uid == os.getuid() and not status.st_mode & stat.S_IWOTH
    holds_home = within(realpath(os.path.expanduser("~")), folder)
    return is_own and not holds_home and folder not in _SYSTEM


def _can_travel_alone(path: str) -> bool:
    """Whether a path is of a file or link that lies behind no link, and is not farside's own."""
    if not (os.path.isfile(path) or islink(path)):
        return False
    folder = dirname(path)
    return folder == realpath(folder) and not path.startswith(FARSIDE_FOLDER)


def _is_empty(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is None
    except OSError:
        return False
