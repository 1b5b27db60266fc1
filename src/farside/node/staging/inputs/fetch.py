"""Brings a job's remote inputs into a cache."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from farside.model.errors import TargetError, missing_extra
from farside.node.staging.inputs import git, http

_SECRETS = re.compile(r"(?<=://)[^/\s@]*:[^/\s]*@|(?<=https://)[^/\s]*@|\?[^\s']+")


def fetch(source: str, cache: str, progress: Callable[[str], None]) -> str:
    """The file or folder below `cache` that holds what `source` does now. It will never change."""
    scheme = source.partition("://")[0].lower()
    cache = os.path.abspath(cache)
    try:
        if scheme in ("http", "https"):
            return http.fetch(source, f"{cache}/web", progress)
        if scheme in ("git+https", "git+http", "git+ssh", "git+file"):
            return git.fetch(source, f"{cache}/git", progress)
        if scheme in ("s3", "gs"):
            try:
                from farside.node.staging.inputs import buckets

                return buckets.fetch(source, f"{cache}/buckets", progress)
            except ImportError as error:
                raise TargetError(missing_extra("buckets", f"Reading {scheme}://")) from error
        problem = "The URL must start with http, https, s3, gs, git+https, git+ssh or git+file."
    except TargetError as error:
        problem = str(error)
    except ValueError as error:
        problem = f"The URL cannot be used ({error}). Check its spelling."
    except OSError as error:
        problem = f"The cache cannot be written ({error}). Check the space and rights in {cache}."
    # Other programs' messages quote URLs, with the passwords and signatures in them.
    raise TargetError(_SECRETS.sub("", problem))
