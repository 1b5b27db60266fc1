"""The harness that follows the guides passes a right page, and fails a wrong one."""

from pathlib import Path

import pytest
from guides import follow_text
from support import ROOT


def page(*blocks):
    return "\n\n".join(blocks).replace("~~~", "```")


def test_a_page_is_followed_from_top_to_bottom(home):
    steps = []
    printed = follow_text(
        page(
            '~~~text title="data/a.txt"\none 1\ntwo\nthree\n~~~',
            "~~~sh\ncd data\nname=b.txt\n~~~",
            "<!-- not run: an example -->\n~~~sh\nfalse\n~~~",
            "<!-- test: typed -->\n~~~\nwords\n~~~",
            "<!-- after: wait -->",
            "~~~console\n$ cp a.txt \\\n $name\n$ cat $name\none  ...\n...\n~~~",
            "<!-- fails -->\n~~~console\n$ echo no >&2; false\nno\n~~~",
        ),
        typed=steps.append,
        wait=lambda: steps.append(Path("data/b.txt").exists()),
    )
    assert printed == "one 1\ntwo\nthree\nno\n"
    assert steps == ["words\n", False]


@pytest.mark.parametrize(
    "wrong",
    [
        "~~~sh\nfalse\ntrue\n~~~",
        "~~~console\n$ false\n~~~",
        "~~~console\n$ echo one\ntwo\n~~~",
        "~~~console\n$ echo one; echo two\non...\n~~~",
        "<!-- fails -->\n~~~console\n$ true\n~~~",
        "~~~python\nprint('never run')\n~~~",
    ],
)
def test_a_wrong_page_fails(wrong):
    with pytest.raises(AssertionError):
        follow_text(page(wrong))


def test_every_page_with_an_example_is_followed():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*guide*.py"))
    for path in [*ROOT.glob("docs/learn/*.md"), *ROOT.glob("docs/guides/*.md")]:
        if "```" in path.read_text():
            assert path.stem in tests, f"No test follows {path.name}"
