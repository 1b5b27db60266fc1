"""A MkDocs hook that fails the build where the site would show a page unlike a git host does.

A git host reads CommonMark. The site's Markdown is stricter: a list or table needs an empty line
before it, and what is nested in a list needs four spaces.
"""

from markdown_it import MarkdownIt
from mkdocs.plugins import get_plugin_logger

log = get_plugin_logger("same_rendering")
COMMONMARK = MarkdownIt("commonmark").enable("table")
TAGS = ("<ul", "<ol", "<li>", "<tr>", "<pre")


def on_page_content(html, page, config, files):
    if page.file.generated_by:
        return
    expected = COMMONMARK.render(page.markdown)
    for tag in TAGS:
        if html.count(tag) != expected.count(tag):
            log.warning(
                f"{page.file.src_uri} has {html.count(tag)} of {tag.strip('<>')} in the site, and "
                f"{expected.count(tag)} on a git host. Put an empty line before each list, table "
                "and block of code, and indent what is inside a list by four spaces."
            )
