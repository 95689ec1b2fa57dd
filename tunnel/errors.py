"""The failures that reach the operator as one line, with no traceback."""


class TunnelError(Exception):
    """Something failed. The message names the cause and the next step."""

    exit_status = 1


class UsageError(TunnelError):
    """The command line or the configuration is wrong."""

    exit_status = 2


def describe(error: OSError) -> str:
    return (error.strerror or str(error)).lower()
