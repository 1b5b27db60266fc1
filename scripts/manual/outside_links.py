"""A MkDocs hook that makes links which leave docs/ work in the site, as they do on a git host.

The changelog, the guide for contributors and the examples become pages of the site. A link to any
other file outside docs/ stays broken, and so fails the build.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
LINK_TARGET = re.compile(r"(?<=\]\()(?!\w+:)[^#)\s]+")
CODE_BLOCK = re.compile(r"(?ms)(^```.*?^```$)")
LANGUAGES = {".ipynb": "json", ".py": "python", ".toml": "toml", ".txt": "text", ".yaml": "yaml"}


def is_shown(path):
    """Whether a file or folder among the examples gets a page."""
    parts = path.relative_to(ROOT).parts
    if any(part.startswith((".", "__")) or part == "outputs" for part in parts):
        return False
    return path.is_dir() or path.suffix == ".md" or path.suffix in LANGUAGES


def outside_pages():
    """The page of each file or folder outside docs/ that has one, by its path in the repository."""
    pages = {
        "CHANGELOG.md": "changelog.md",
        "CONTRIBUTING.md": "contributing.md",
        "examples": "examples/index.md",
    }
    for path in filter(is_shown, sorted((ROOT / "examples").rglob("*"))):
        name = path.relative_to(ROOT).as_posix()
        if path.is_dir():
            pages[name] = f"{name}/index.md"
        else:
            pages[name] = f"{name}.md"
    return pages


def as_markdown(path):
    """A folder as a list of its files, a page as it is, and any other file as a block of code."""
    if path.suffix == ".md":
        return path.read_text()
    title = f"# {path.relative_to(ROOT)}\n\n"
    if path.is_dir():
        entries = filter(is_shown, sorted(path.iterdir()))
        return title + "".join(f"- [{entry.name}]({entry.name})\n" for entry in entries)
    return f"{title}````{LANGUAGES[path.suffix]}\n{path.read_text()}````\n"


def relink(markdown, folder, page, outside):
    """Point the links that were written in `folder` of the repository at the site's pages."""

    def site_target(link):
        path = posixpath.normpath(posixpath.join(folder, link[0]))
        if path.startswith("docs/"):
            target = path.removeprefix("docs/")
        elif path == "README.md":
            target = "index.md"
        elif path in outside:
            target = outside[path]
        else:
            return link[0]
        return posixpath.relpath(target, posixpath.dirname(page) or ".")

    parts = CODE_BLOCK.split(markdown)
    parts[::2] = [LINK_TARGET.sub(site_target, prose) for prose in parts[::2]]
    return "".join(parts)


def on_files(files, config):
    outside = outside_pages()
    for file in files.documentation_pages():
        folder = posixpath.join("docs", posixpath.dirname(file.src_uri))
        file.content_string = relink(file.content_string, folder, file.src_uri, outside)
    for name, page in outside.items():
        path = ROOT / name
        folder = name if path.is_dir() else posixpath.dirname(name)
        content = relink(as_markdown(path), folder, page, outside)
        inclusion = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page, content=content, inclusion=inclusion))
    return files
