"""Tells URLs from paths, and hides the credentials that a URL may hold."""

import os
import re

HIDDEN = "***"

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*::)*[a-zA-Z][a-zA-Z0-9+.-]+://")
# In Azure's and Hugging Face's URLs an "@" follows a container or a repository, and there is no password.
_USER = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@", re.IGNORECASE)
_QUERY = re.compile(r"(https?://[^?\s]*\?)[^\s'\"]+", re.IGNORECASE)


def is_url(path: str) -> bool:
    return "://" in path and _SCHEME.match(path) is not None


def redact(text: str) -> str:
    """`text` with the user, password and query of each URL in it hidden. A signed URL's secret is in its query."""
    return _QUERY.sub(rf"\1{HIDDEN}", _USER.sub(f"{HIDDEN}@", text)) if "://" in text else text


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def local_path(path: str) -> str | None:
    """The path on this machine that `path` names; None for a remote file."""
    path = path.removeprefix("file://")
    return None if is_url(path) else os.path.expanduser(path)


def without_query(path: str) -> str:
    return path.partition("?")[0] if is_http(path) else path
