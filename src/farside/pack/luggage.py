"""All that a job takes along when it does not simply run with its submitter's files and Python."""

from __future__ import annotations

import os
import sys
from os.path import dirname, islink, realpath

from farside.agent.home import Home
from farside.model.errors import SpecError
from farside.model.record import Code, Destination
from farside.model.spec import JobSpec, names_dockerfile
from farside.pack.imports import Survey, is_installed
from farside.pack.project import find_declarations, find_project
from farside.pack.snapshot import OURS, Leads, store_manifest
from farside.pack.tree import Tree, check_size, entry_of
from farside.runner.copy import outermost
from farside.runner.files import within

# A copy takes the place of its folder, and a container could not do without these.
_SYSTEM = ("/", "/bin", "/dev", "/etc", "/lib", "/opt", "/proc", "/usr", "/usr/bin", "/usr/local")


class Luggage:
    def __init__(self, home: Home, cwd: str, leads: Leads, spec: JobSpec, to: Destination) -> None:
        self._home, self._cwd, self._leads, self._spec, self._to = home, cwd, leads, spec, to
        self._project = find_project(cwd)
        self._root = self._project or cwd
        self._survey = Survey(leads.path, cwd)
        if to.copied:
            self._survey.follow(leads.modules, leads.scripts, leads.optional_scripts)

    def environment(self) -> str | None:
        """The blob that says which packages to install, if any."""
        spec, to, leads, survey = self._spec, self._to, self._leads, self._survey
        automatic = to.bare and spec.packages is None
        files = find_declarations(self._cwd, self._root) if automatic else []
        implied = automatic and (files or survey.installed or survey.own or leads.programs)
        if not (implied or spec.packages or leads.packages):
            return None
        from farside.pack.declared import first_declared, from_option
        from farside.pack.environment import Chooser

        declared = first_declared(files) if automatic else from_option(spec.packages, self._cwd)
        chooser = Chooser(self._home, declared, self._root)
        if automatic:
            chooser.add_imports(survey, leads.programs)
        chooser.add(leads.packages)
        return chooser.store(gpu=bool(spec.resources.gpus), linux=to.copied, like_here=to.bare)

    def code(self) -> Code:
        """The whole project, and whatever else of the user's the job imports."""
        home, root = self._home, self._root
        if root in _SYSTEM:
            raise SpecError(f"A job cannot have its copy at {root}; submit from a folder of yours.")
        environment = self.environment()  # First, since it may lead to editable packages' files.
        folders = self._whole_folders()
        trees = [Tree(home, folder) for folder in folders]
        check_size(trees, root, self._spec.max_project_size)
        singles = {file: entry_of(home, file) for file in self._single_files(folders)}
        occasion = [root, singles] if len(trees) == 1 else None
        if not (snapshot := occasion and trees[0].unchanged_since(occasion)):
            entries = {path: entry for tree in trees for path, entry in tree.store().items()}
            snapshot = store_manifest(home, root, {**entries, **singles})
            for tree in trees:
                tree.remember(occasion, snapshot)
        return Code(root, snapshot, True, self._import_path(), environment, sys.executable)

    def _whole_folders(self) -> list[str]:
        """A package travels with its data files, and a Dockerfile with what lies beside it."""
        image, own = self._spec.image or "", map(realpath, self._survey.own)
        packages = [path for path in own if os.path.isfile(f"{path}/__init__.py")]
        context = dirname(image) if names_dockerfile(image) else None
        return outermost(filter(None, [self._project, context, *packages]))

    def _single_files(self, folders: list[str]) -> set[str]:
        named = [*self._survey.files, *self._leads.sources, *filter(islink, self._survey.own)]
        files = {file for each in named for file in (each, realpath(each))}
        files = {file for file in files if not any(within(file, folder) for folder in folders)}
        return {
            file
            for file in (*files, *self._leads.scripts)  # What is run travels even if it is ignored.
            if (os.path.isfile(file) or islink(file))
            and dirname(file) == realpath(dirname(file))
            and not file.startswith(OURS)
        }

    def _import_path(self) -> list[str]:
        leads, found = self._leads, [dirname(path) for path in self._survey.own]
        given = {entry: realpath(os.path.join(self._cwd, entry)) for entry in leads.path}
        told = [given[entry] for entry in leads.exported]
        # An editable install of the project itself, whether or not the job was seen to import it.
        told += [realpath(entry) for entry in sys.path[1:] if entry and self._project]
        path = [folder for folder in told if within(folder, self._root) or folder in found]
        path += [folder for folder in found if folder not in given.values()]
        return [folder for folder in dict.fromkeys(path) if not is_installed(folder)]
