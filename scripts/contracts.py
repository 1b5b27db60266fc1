"""An import-linter contract: some packages may import only farside and the standard library."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class StandardLibraryOnly(Contract):
    packages = fields.ListField(subfield=fields.StringField())
    allowed = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        known = {"farside", *sys.stdlib_module_names}
        found = {
            f"{module} -> {imported}"
            for package in self.packages
            for module in {package, *graph.find_descendants(package)}
            for imported in graph.find_modules_directly_imported_by(module)
            if imported.partition(".")[0] not in known
        }
        # The job's boot file runs the user's own sitecustomize, if there is one.
        strays = sorted(s for s in found - set(self.allowed) if not s.endswith("> sitecustomize"))
        return ContractCheck(kept=not strays, metadata={"strays": strays})

    def render_broken_contract(self, check):
        for stray in check.metadata["strays"]:
            output.print_error(stray)
