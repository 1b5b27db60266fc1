"""A task keeps its function's signature for type checkers."""

import pytest
from support import ROOT, write

PROGRAM = """
    import farside

    @farside.task(cpus=1)
    def train(lr: float) -> str: return ""

    reveal_type(train.options(gpus=1).submit(lr=0.1).result())
    reveal_type(list(train.map([0.1])))
    train.run("fast")
    farside.tsak
    """


@pytest.mark.slow
def test_mypy_sees_through_a_task(user, monkeypatch):
    monkeypatch.setenv("MYPYPATH", str(ROOT / "src"))  # Else it reads PyTorch too, for minutes.
    alone = "--no-site-packages", "--follow-imports=silent", "--ignore-missing-imports"
    done = user.run("-m", "mypy", *alone, write("program.py", PROGRAM), status=1)
    lines = done.stdout.splitlines()
    findings = [line.replace("builtins.", "") for line in lines]
    assert 'Revealed type is "str"' in findings[0]
    assert 'Revealed type is "list[str]"' in findings[1]
    assert 'expected "float"' in findings[2]
    assert 'no attribute "tsak"' in findings[3]
