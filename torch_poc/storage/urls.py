"""Tells URLs from paths, and hides the credentials that a URL may hold."""

import os
import re

HIDDEN = "***"

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*::)*[a-zA-Z][a-zA-Z0-9+.-]+://")
# In Azure's and Hugging Face's URLs an "@" follows a container or a repository, and there is no password.
_USER = re.compile(
    r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@"
    r"|(?<=://)[^/\s:\[]+:(?!:|\d+(?![^/\s'\"]))[^@\n]*@",  # What follows the colon is no port, and was not escaped.
    re.IGNORECASE,
)
_QUERY = re.compile(r"(https?://[^?\s]*\?)\S*[^\s'\"),]", re.IGNORECASE)
_WHOLE_QUERY = re.compile(r"(https?://[^?]*\?).+", re.IGNORECASE | re.DOTALL)


def is_url(path: str) -> bool:
    return "://" in path and _SCHEME.match(path) is not None


def redact(text: str) -> str:
    """`text` with the user, password and query of each URL in it hidden. A signed URL's secret is in its query."""
    if "://" not in text:
        return text
    return (_WHOLE_QUERY if is_url(text) else _QUERY).sub(rf"\1{HIDDEN}", _USER.sub(f"{HIDDEN}@", text))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def local_path(path: str) -> str | None:
    """The path on this machine that `path` names; None for a remote file."""
    path = path.removeprefix("file://")
    return None if is_url(path) else os.path.expanduser(path)


def without_query(path: str) -> str:
    return path.partition("?")[0] if is_http(path) else path
