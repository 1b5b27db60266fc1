"""Merges a patch into a manifest, here and with no server."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any


def merged(base: Any, patch: Any) -> Any:
    """`base` with a patch applied.

    Tables merge, and None removes a key. In a list of tables, those with a name merge by it, and
    any others are added. Anything else is replaced.
    """
    if isinstance(base, dict) and isinstance(patch, Mapping):
        return _merged_tables(base, patch)
    is_list_of_tables = isinstance(patch, list) and all(isinstance(item, Mapping) for item in patch)
    if isinstance(base, list) and is_list_of_tables:
        return _merged_lists(base, patch)
    return copy.deepcopy(patch)


def _merged_tables(base: dict[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    table = dict(base)
    for key, value in patch.items():
        table[key] = merged(base.get(key), value)
    return {key: value for key, value in table.items() if value is not None}


def _merged_lists(base: list[Any], patch: list[Mapping[str, Any]]) -> list[Any]:
    unmatched = {item["name"]: item for item in patch if "name" in item}
    items = []
    for item in base:
        changes = unmatched.pop(item.get("name"), {})
        items.append(merged(item, changes))
    added = [item for item in patch if "name" not in item or item["name"] in unmatched]
    return items + added
