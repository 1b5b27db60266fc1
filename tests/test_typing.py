"""A task keeps its function's signature for type checkers."""

import pytest
from support import write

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
def test_mypy_sees_through_a_task(user):
    lines = user.run("-m", "mypy", write("program.py", PROGRAM), status=1).stdout.splitlines()
    said = [line.replace("builtins.", "") for line in lines]
    assert 'Revealed type is "str"' in said[0]
    assert 'Revealed type is "list[str]"' in said[1]
    assert 'expected "float"' in said[2]
    assert 'no attribute "tsak"' in said[3]
