"""Errors that the user can mend, and how commands report them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message names the file or key, the cause and the cure."""


@contextmanager
def reported() -> Iterator[None]:
    """End a command on bad input, a refusal by the system or Ctrl-C with a message in place of a traceback."""
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
