"""Decides which of a job's links, such as `latest`, come home as links and not as copies."""

from __future__ import annotations

import os

from farside.node.workdir.view import Selection, paths_below
from farside.state.files import within


def keep_links(
    destinations: Selection, folder: str, files: Selection, links: dict[str, str]
) -> dict[str, str]:
    """Take out of `destinations` the copies that a link can stand for, and return those links.

    `files` and `links` are those of one of the job's areas, which goes to `folder`. A link is kept
    if its target comes too. It is also kept if there is a link at its place already, since copies
    would be written through that one; its target is then added. The result has each link's text.
    """
    if not links:
        return {}
    sorted_paths = sorted(files)
    kept = {}
    for link, target in links.items():
        if within(link, target):  # It leads in a circle.
            continue
        through_link = [link] if link in files else paths_below(sorted_paths, link)
        copies = [
            path for path in through_link if destinations.get(f"{folder}/{path}") == files[path]
        ]
        if not copies:
            continue
        originals = {f"{folder}/{target}{path[len(link) :]}": files[path] for path in copies}
        target_comes_too = originals.items() <= destinations.items()
        if target_comes_too or os.path.islink(f"{folder}/{link}"):
            for path in copies:
                del destinations[f"{folder}/{path}"]
            destinations.update(originals)
            kept[f"{folder}/{link}"] = os.path.relpath(f"/{target}", os.path.dirname(f"/{link}"))
    return kept
