"""The examples of the README and docs/. All are parsed, and those that `RUN` selects are run."""

import ast
import inspect
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from guides import lead_to_testbed
from support import ROOT, add_target, git, write

import farside
from farside.cli.commands import root
from farside.cli.parameters import given_options
from farside.client.targets import named_targets
from farside.config.documents import read_toml
from farside.config.job_file import read_job_file
from farside.model.spec import OPTIONS, parse_options
from farside.tuning.space import parse_parameters

DOCS = ROOT / "docs"
PAGES = {str(path.relative_to(DOCS)): path for path in sorted(DOCS.rglob("*.md"))}
PAGES |= {name: ROOT / name for name in ("README.md", "CONTRIBUTING.md")}
FENCE = re.compile(r'(?ms)^```(\w*)(?: title="([^"]+)")?[^\n]*\n(.*?)^```$')
# For each target, the pages' shell lines that are run there.
RUN = {
    "local": {
        "reference/local.md": ".",
        "reference/cli.md": "farside run (?!analysis)",
        "reference/distributed.md": "try it out here",
        "reference/cleaning.md": r"^farside (rm --state|gc +(#|--older))",
    },
    "docker": {"reference/docker.md": r"doctor|hello\.py"},
    "ssh://gpu1": {"reference/ssh.md": r"doctor|hello\.py|targets ssh://gpu1"},
    "slurm://login": {"reference/slurm.md": r"targets|hello\.py|plan"},
    "k8s": {"reference/kubernetes.md": r"doctor|hello\.py|plan"},
}
every_page = pytest.mark.parametrize("page", PAGES)


def blocks(page, *languages):
    """A page's blocks, without the files of a guide, which the guide's own test uses."""
    found = FENCE.findall(PAGES[page].read_text())
    if page.startswith(("learn/", "guides/")):
        found = [(language, title, text) for language, title, text in found if not title]
    return [text for language, _, text in found if language in languages]


def shell_lines(page):
    consoles = (text.replace("\\\n", "") for text in blocks(page, "console"))
    typed = (re.findall(r"(?m)^\$ (.*)", text) for text in consoles)
    written = (text.replace("\\\n", "").splitlines() for text in blocks(page, "sh"))
    return [line for lines in (*written, *typed) for line in lines]


def farside_commands(line):
    """The words after each `farside` that a line would execute."""
    lexer = shlex.shlex(line.replace(" 2>&1", ""), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        if re.fullmatch(r"[();<>|&]+", word):
            commands.append([])
        else:
            commands[-1].append(word)
    for words in commands:
        words = words[3:] if words[:3] == ["testbed/testbed", "exec", "--"] else words
        if words[:1] == ["farside"]:
            yield words[1:]


def check_command(name, *words):
    given = root.commands[name].make_context(name, list(words)).params
    given_options({option: given[option] for option in given.keys() & OPTIONS.keys()})
    if given.get("param"):
        parse_parameters(given["param"])


def check_python(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "farside":
            assert node.attr in farside.__all__
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if re.fullmatch(r"farside\.(task|command|sweep|Executor)|.*\.options", called):
            own = inspect.signature(getattr(farside, called.split(".")[-1], farside.task))
            options = (each for each in node.keywords if each.arg not in own.parameters)
            parse_options({each.arg: ast.literal_eval(each.value) for each in options})


def check_toml(page, home):
    """A page's blocks make one file, in which a target that is only added to needs a URL."""
    config = write(home / "config.toml", "\n".join(blocks(page, "toml")))
    if "project" not in (table := read_toml(str(config))):
        for name in re.findall(r"(?m)^\[targets\.(\w+)\.", config.read_text())[:1]:
            if "url" not in table["targets"][name]:
                add_target(home, name, url="local")
        assert table.get("targets", {}).keys() <= named_targets().keys()


@every_page
def test_examples_parse(page, home):
    languages = {language for language, _, _ in FENCE.findall(PAGES[page].read_text())}
    assert languages <= {"", "console", "py3", "pycon", "python", "sh", "text", "toml", "yaml"}
    for line in shell_lines(page):
        for words in farside_commands(line):
            check_command(*words)
    for text in blocks(page, "python"):
        check_python(text)
    has_other_tools_yaml = page in ("reference/convert.md", "reference/hydra.md")
    for text in () if has_other_tools_yaml else blocks(page, "yaml"):
        read_job_file(str(write("job.yaml", text)))
    check_toml(page, home)


@every_page
def test_prose_names_real_commands_and_pages(page):
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", path.read_text()))
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    prose = FENCE.sub("", PAGES[page].read_text())
    for name, rest in re.findall(r"`farside ([a-z]+)([^`]*)`", prose):
        flags = {flag for each in root.commands[name].params for flag in each.opts}
        assert set(re.findall(r" (--[\w-]+)", rest)) <= flags, f"farside {name}{rest}"
    for file, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / file if file else PAGES[page]
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{file}#{anchor}"


def test_the_sites_navigation_has_every_page():
    listed = re.findall(r"(?m)^ +- (?:.*: )?(\S+\.md)$", (ROOT / "mkdocs.yml").read_text())
    assert {str(path.relative_to(DOCS)) for path in DOCS.rglob("*.md")} <= set(listed)


def test_no_page_asks_an_index_for_farside():
    by_name = re.compile(r"farside\[|pip install [\"']?farside\b")
    assert not [page for page, path in PAGES.items() if by_name.search(path.read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "index.md"])
def test_the_first_job_runs(page, home):
    assert run_lines(page, "hello from a job") == "hello from a job\n"


def test_the_readme_function_runs(user):
    [script] = blocks("README.md", "python")
    done = user.script(f"{script}print(job.result())")
    assert done.stdout == "working on 3\nworking on 5\nworking on 6\n16\n"


def test_doctor_says_when_the_first_container_cannot_start(user, home, monkeypatch):
    monkeypatch.setenv("PATH", str(home.parent / "bin"))
    assert "There is no `docker` on the PATH" in user.farside("doctor", "docker", status=125).stdout


def run_lines(page, pattern, folder="."):
    """Returns what they printed."""
    lines = [line for line in shell_lines(page) if re.search(pattern, line)]
    assert lines, f"{page} has no line with {pattern}"
    words = ["bash", "-exo", "pipefail", "-c", "\n".join(lines)]
    done = subprocess.run(
        words, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert not done.returncode, f"{page}:\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(
    params=[
        "local",
        "docker",
        "ssh://gpu1",
        pytest.param("slurm://login", marks=pytest.mark.xdist_group("cluster")),
        pytest.param("k8s", marks=pytest.mark.xdist_group("kube")),
    ]
)
def on(request, home):
    """A target as the manual names it, which here leads to the testbed."""
    lead_to_testbed(request, request.param)
    return request.param


@pytest.mark.slow
def test_each_page_leads_to_a_first_job(on):
    write("train.py", "print('trained')")
    write("job.yaml", blocks("reference/options.md", "yaml")[0])
    printed = "".join(run_lines(page, pattern) for page, pattern in RUN[on].items())
    assert "hello from " in printed


def test_the_conversion_is_as_shown(user):
    original, converted, *_ = blocks("reference/convert.md", "yaml")
    write("container.yaml", original)
    run_lines("reference/convert.md", "farside convert")
    assert Path("job.yaml").read_text() == converted


@pytest.mark.slow
@pytest.mark.timeout(600)  # Each target installs and compiles scikit-learn.
def test_one_training_goes_everywhere_by_changing_on(on):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("outputs"))
    shutil.copy(ROOT / "pyproject.toml", ".")
    git("init", "--quiet")
    line = f"^farside run --on {on} -f job.yaml$"
    assert "200 trees: accuracy 0.9" in run_lines("README.md", line, "examples")
    assert b"RandomForestClassifier" in Path("examples/outputs/model.pkl").read_bytes()
