"""The exceptions. Each message is the line that the command `outrigger` would end with."""


class Error(Exception):
    """The base of every exception that Outrigger raises."""

    __module__ = "outrigger"


class TransientError(Error):
    """A failure that a restart may get past, such as a peer that stayed away. Exit status 1."""

    __module__ = "outrigger"


class UsageError(Error, ValueError):
    """A wrong option or argument. Exit status 2."""

    __module__ = "outrigger"


class FatalError(Error):
    """A failure that a restart would meet again, such as a gradient of NaN. Exit status 3."""

    __module__ = "outrigger"


class Restart(Error):
    """The job went back to a checkpoint, and this rank had to go with it.

    The client or optimizer has already restored the step and state of that checkpoint. Enter the
    training loop again, or let the process end and have it restarted.
    """

    __module__ = "outrigger"
