"""The reference pages that are made from the code, or that quote it."""

import doctest

import pytest
from support import write

import farside
from scripts.manual import python_api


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
