"""A file as people save it reads like the clean one, or is refused with the line and the cause."""

import codecs
import os
from pathlib import Path

import pytest
from support import write

import farside
from farside.client.targets import named_targets
from farside.config.env_file import read_env_file
from farside.config.job_file import read_job_file
from farside.pack.lockfiles import read_packages_option


def _read_as_config(path):
    """The defaults of the target `small`, with the file as the home's config.toml."""
    os.replace(path, Path(os.environ["FARSIDE_HOME"], "config.toml"))
    return named_targets()["small"].defaults


def _read_as_pyproject(path):
    """The defaults of the target `small`, with the file's tables moved into a pyproject.toml."""
    data = Path(path).read_bytes()
    Path("pyproject.toml").write_bytes(data.replace(b"[t", b"[tool.farside.t"))
    return named_targets()["small"].defaults


READERS = {
    "job.yaml": read_job_file,
    "config.toml": _read_as_config,
    "table.toml": _read_as_pyproject,
    "NEEDS.TXT": lambda path: read_packages_option((path,), ".").requirements,
    ".env": read_env_file,
}
TOML = '[targets.small]\nurl\t= "local"  # here\ndefaults = { on = "local", max_price = 1e-5 }\n'
# For each reader, a text and what it should make of that.
SAMPLES = {
    "job.yaml": (
        "env: &e {A: 1e-5} # c\nlabels: {<<: *e, on: 1:30}\nspot: Yes\nec2: {types: [a]}\n---\n",
        (
            None,
            {
                "env": {"A": "1e-5"},
                "labels": {"A": "1e-5", "on": "1:30"},
                "spot": True,
                "ec2": {"types": ["a"]},
            },
        ),
    ),
    "config.toml": (TOML, {"on": ("local",), "max_price": 1e-5}),
    "table.toml": (TOML, {"on": ("local",), "max_price": 1e-5}),
    "NEEDS.TXT": (
        "# ours\n\tnumpy >= 1\t# new\nrich \\\n  --hash=sha256:0\n",
        ["numpy>=1", "rich"],
    ),
    ".env": (
        "# keys\n\nexport A=1e-5 # small\n\tb = \"é\nz\"\nC='${A}'\nD=\n",
        {"A": "1e-5", "b": "é\nz", "C": "${A}", "D": ""},
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_line_ends_and_a_byte_order_mark_change_nothing(home, name):
    text, expected = SAMPLES[name]
    from_windows = codecs.BOM_UTF8 + text.rstrip().replace("\n", "\r\n").encode()
    for data in (text.encode(), from_windows):
        Path(name).write_bytes(data)
        assert READERS[name](name) == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("job.yaml", "cpus: 1\non:\xa0local\nname: a", "line 2: .* U.00A0 .no-break space"),
        ("job.yaml", "```yaml\ncpus: 1\n```", "line 1: .* Remove the ```"),
        ("job.yaml", "cpus: 1\nname: 'a\non: b\n\n", "line 2: .* quotes"),
        ("job.yaml", "env:\n  A: 1\n  A: 2", "line 3: A is already given on line 2"),
        ("job.yaml", "env:\n  A: !x9", "line 2: Text that begins with ! or &"),
        ("job.yaml", "env:\n  A: &x9", "line 2: Text that begins with ! or &"),
        ("job.yaml", "outputs:\n- *.pt", r"line 2: .* begins with \* must be put in quotes"),
        ("job.yaml", 'workdir: "C:\\work"', "line 1: .* single quotes"),
        ("job.yaml", "cpus: 1\n---\ncpus: 2", "line 3: A job file is a list .* for one job"),
        ("job.yaml", "RAM: 4G", "line 1: .* Did you mean 'memory'"),
        ("job.yaml", "env: .env", "line 1: .* use `env_file`"),
        ("job.yaml", "cpus: 1\nenv:\n  A=1\n  B=2", "line 2: .* begin each with `- `"),
        ("job.yaml", "outputs: a.pt\n  b.pt", "line 1: .* begin each with `- `"),
        ("job.yaml", "image: a\nmem: 1", "line 2: .* Did you mean 'memory'.$"),
        ("config.toml", "[targets.dokcer]", "line 1: .* Did you mean 'docker'"),
        ("job.yaml", "cpus: 1\nenv: {A:1}", "line 2: Put a space after the colon in A:1"),
        ("job.yaml", "gpus: L4,T4", "line 1: .* for alternatives, give a list"),
        ("job.yaml", "%YAML 1.3\n---\ncpus: 1", "drop its %YAML line"),
        ("job.yaml", "kind: Pod\nspec: {containers: [{}]}", "line 1: .* `farside convert`"),
        ("config.toml", "[targets.a]\nURL = 'local'", "line 1: .* give a a `url`, in lower case"),
        ("config.toml", "[targets.local]\ngpus = 1", "line 2: .* write defaults = { gpus"),
        ("config.toml", "[targets.a]\nurl = 'a'\nurl = 'b'", "line 3.* already given; keep one"),
        ("config.toml", "[targets.a]\nurl = \u201ca\u201d", "line 2.*left double quotation"),
        ("config.toml", "[targets.local.defaults]\nspot = True", "line 2.* small letters"),
        ("config.toml", "[targets.local]\ngrace = 1:30", "line 2.* with the quotes"),
        ("config.toml", "\n# caf\xe9".encode("latin-1"), "line 2: It is not UTF-8"),
        ("NEEDS.TXT", "numpy".encode("utf-16"), "line 1: It is not UTF-8"),
        ("NEEDS.TXT", "a\nscikit\u2011learn", "line 2: .*non-breaking hyphen"),
        ("NEEDS.TXT", "a\n-r ada's.txt", "line 2: a quote is not closed"),
        (".env", "A=hunter2\n\n\nA=hunter2", "line 4: A is already given on line 1"),
        (".env", "A=1\nB: hunter2", "line 2: It is not of the form NAME=VALUE"),
        (".env", 'A="hunter2', "line 1: .* quotes"),
        (".env", "A=1\nhunter2", "line 2: It has no value"),
        (".env", "A=${HOME}/hunter2", "line 1: .* not expanded"),
        (".env", "CUDA_VISIBLE_DEVICES=0", "line 1: .* ask with `gpus`"),
    ],
)
def test_a_fault_is_named_with_its_line(home, name, data, message):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    with pytest.raises(farside.SpecError, match=f"{name}.*{message}") as refusal:
        READERS[name](name)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
def test_a_job_file_keeps_text_but_in_a_patch_of_the_pod(home):
    text = """
        gpus: none
        env:
          A=one
          two
        packages:
          torch
          >=2
        kubernetes:
          node_selector: {fast: true}
          pod: {spec: {hostIPC: True, priority: 010, hostname: "5", affinity: null}}
    """
    patch = {"hostIPC": True, "priority": 8, "hostname": "5", "affinity": None}
    _, options = read_job_file(str(write("job.yaml", text)))
    assert options == {
        "gpus": (),
        "env": {"A": "one two"},
        "packages": ("torch >=2",),
        "kubernetes": {"node_selector": {"fast": "true"}, "pod": {"spec": patch}},
    }


def test_an_env_file_reaches_the_job_and_is_not_stored(home, user, monkeypatch):
    monkeypatch.setenv("A", "shell")
    monkeypatch.setenv("C", "shell")
    write(".env", "A=hunter2\nB=file\nC")
    script = 'echo "$A $B $C" | tr a-z A-Z'
    done = user.farside("run", "--env-file", ".env", "--env", "B=flag", "sh", "-c", script)
    assert done.stdout == "HUNTER2 FLAG SHELL\n"
    assert not any(b"hunter2" in path.read_bytes() for path in home.rglob("*") if path.is_file())

    # A rerun reads the file again.
    write(".env", "A=new\nC=too")
    assert user.farside("rerun", "echo").stdout == "NEW FLAG TOO\n"


def test_a_missing_env_file_is_refused(home):
    with pytest.raises(farside.SpecError, match="env_file: there is no file"):
        farside.task(print, env_file="missing").plan()


def write_chain_of_requirements():
    """Write 0.txt to 70.txt. Each includes the next three times, and the last asks for numpy."""
    for n in range(70):
        write(f"{n}.txt", f"-r {n + 1}.txt\n-r {n + 1}.txt\n-c {n + 1}.txt")
    write("70.txt", "numpy")


def test_requirements_that_are_reached_in_many_ways_are_read_once(home):
    write_chain_of_requirements()
    declared = read_packages_option(("20.txt",), ".")
    assert (declared.requirements, declared.constraints) == (["numpy"], ["numpy"])


def test_requirements_that_include_each_other_too_deeply_are_refused(home):
    write_chain_of_requirements()
    with pytest.raises(farside.SpecError, match=r"63\.txt, line 1: .* over 64 deep"):
        read_packages_option(("0.txt",), ".")
