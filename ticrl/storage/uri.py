"""String operations on URIs such as s3://KEY:SECRET@bucket/prefix?region=eu-west-1."""

import os
import re
from urllib.parse import quote

# Greedy, because a secret may contain an unescaped slash.
_CREDENTIALS = re.compile(r"(?<=://)[^/@]*:\S*@")


def is_uri(location: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(location)


def redact_uri(location: str | os.PathLike[str]) -> str:
    """Remove the credentials and the query, which may hold a token. A local path is unchanged."""
    text = os.fspath(location)
    return _CREDENTIALS.sub("", text.partition("?")[0]) if is_uri(text) else text


def join_uri(uri: str, name: str) -> str:
    """Append `name`, percent-encoded, to the path of `uri`, and keep the query."""
    base, separator, query = uri.partition("?")
    return f"{base.rstrip('/')}/{quote(name)}{separator}{query}"
