"""The names of images are read as Docker reads them."""

import pytest

from farside import SpecError
from farside.images.reference import Reference

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("python", ("docker.io", "library/python", None, None)),
        ("index.docker.io/python:3.12", ("docker.io", "library/python", "3.12", None)),
        ("team/a__b", ("docker.io", "team/a__b", None, None)),
        ("localhost:5000", ("docker.io", "library/localhost", "5000", None)),
        ("localhost/a", ("localhost", "a", None, None)),
        (f"[::1]:5000/a/b:V_1@{DIGEST}", ("[::1]:5000", "a/b", "V_1", DIGEST)),
    ],
)
def test_a_name_is_split_into_its_parts_and_written_back(text, parts):
    assert Reference.parse(text) == parts
    assert Reference.parse(str(Reference(*parts))) == parts


@pytest.mark.parametrize("text", ["", "Python", "a:", "a//b", "http://a.b/c", "a@sha256:1", "a\n"])
def test_a_malformed_name_is_refused(text):
    with pytest.raises(SpecError, match="not the name of an image"):
        Reference.parse(text)
