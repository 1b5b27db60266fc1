"""The reference pages that are made from the code, or that quote it."""

import ast
import doctest
import re

import pytest
from support import ROOT, write

import farside
from farside.model.spec import OPTIONS
from scripts.manual import python_api
from scripts.manual.links import REFERENCE
from scripts.manual.pages import generated_pages


def test_the_generated_pages_are_current():
    for path, text in generated_pages().items():
        assert path.read_text() == text, f"Renew {path.name}: python -m scripts.manual"


def test_each_public_name_has_a_section():
    assert sorted(" ".join(python_api.SECTIONS.values()).split()) == sorted(python_api.DOCUMENTED)


def test_each_option_is_explained():
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", (REFERENCE / "options.md").read_text())
    assert sorted(re.findall(r"\w+", " ".join(first_cells))) == sorted(OPTIONS)


def texts_in(path):
    """A module's strings other than docstrings, with `…` for each value that is put into one."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
        elif isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


@pytest.mark.slow
def test_each_quoted_message_is_in_the_source():
    texts = [text for path in (ROOT / "src").rglob("*.py") for text in texts_in(path)]
    quotes = re.findall(r"(?m)^### (.*)", (REFERENCE / "troubleshooting.md").read_text())
    assert quotes
    for quote in quotes:
        pattern = re.compile(".+".join(map(re.escape, quote.strip("… ").split("…"))))
        assert any(pattern.search(text) for text in texts), quote


@pytest.mark.slow
@pytest.mark.parametrize("name", python_api.DOCUMENTED)
def test_each_public_name_has_an_example_that_runs(name, home):
    refusing = "#!/bin/sh\necho 'ssh: connect to host gpu1: Connection refused' >&2\nexit 255\n"
    write(home.parent / "bin/ssh", refusing).chmod(0o755)
    names = {"farside": farside, "__name__": "__main__"}
    text = python_api.DOCUMENTED[name].__doc__
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    results = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example)
    assert results.attempted and not results.failed


@pytest.mark.slow
def test_the_examples_of_the_python_page_run(user):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```$", (REFERENCE / "python.md").read_text())
    printed = user.script("\n".join(blocks)).stdout.splitlines()
    assert printed[0] == printed[1] == str(0.3 / 3)
    assert printed[2:5] == [
        str(0.6 / 3),
        str({"step": 2, "loss": 0.6 / 3, "attempt": 1}),
        "hello world",
    ]
