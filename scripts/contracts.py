"""Two contracts for import-linter, which has neither."""

import graphlib
import sys

from importlinter import Contract, ContractCheck, fields, output


class _Listing(Contract):
    """A contract that is kept if `faults` finds none."""

    def check(self, graph, verbose):
        faults = sorted(self.faults(graph))
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check):
        for fault in check.metadata["faults"]:
            output.print_error(fault)


class StandardLibraryOnly(_Listing):
    """Some packages import only each other and the standard library."""

    packages = fields.ListField(subfield=fields.StringField())
    allowed = fields.ListField(subfield=fields.StringField())

    def faults(self, graph):
        inside = set(self.packages)
        for package in self.packages:
            inside |= graph.find_descendants(package)
        for module in inside:
            for imported in graph.find_modules_directly_imported_by(module) - inside:
                is_standard = imported in sys.stdlib_module_names
                if not (is_standard or f"{module} -> {imported}" in self.allowed):
                    yield f"{module} -> {imported}"


class NoCycles(_Listing):
    """No module imports itself by way of others, not even within a function."""

    def faults(self, graph):
        # The package's own module only lists the public names, for type checkers and on first use.
        modules = graph.find_descendants("farside")
        imports = {
            name: graph.find_modules_directly_imported_by(name) & modules for name in modules
        }
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            yield " <- ".join(error.args[1])
