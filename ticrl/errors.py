"""Errors that the user can fix: invalid input and missing optional dependencies."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# C0 and C1 controls, Unicode line separators, bidirectional overrides, and undecodable bytes.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret with its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class InputError(ValueError):
    """Invalid input or settings. The CLI prints the message, without a traceback, and exits 2.

    The message is one line: it may quote names from the input, so control characters are escaped.
    """

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class RemoteError(InputError):
    """A remote store failed. Unlike an unreadable file, this stops the command."""


class MissingExtraError(InputError, ModuleNotFoundError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block into an error that names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed. In TiCRL's directory, run: pip install '.[{extra}]'"
        ) from error
