"""The error that a user can put right."""


class UserError(ValueError):
    """Bad input or settings. The message names the file or key, and the remedy."""


def reason(error: BaseException) -> str:
    """A library's error as part of a one-line message."""
    return " ".join(str(error).split())[:300] or type(error).__name__
