"""Errors that a user can act on. The command line prints them without a traceback."""


class UffcError(Exception):
    """Base of every error raised for a cause outside the package."""


class InputError(UffcError, ValueError):
    """A file, setting or argument cannot be used."""


class BackendError(UffcError, RuntimeError):
    """A back end that was asked for by name cannot run."""


class TrainingError(UffcError, RuntimeError):
    """A run cannot go on."""


class NoRoomError(TrainingError):
    """Memory ran out, and nothing more can be saved. The run's state is whole."""


class Interrupted(BaseException):
    """Training was told to stop, and has saved its checkpoint.

    Args:
        message: what to tell the user.
        signal: the number of the signal. The command exits with 128 more than it.
    """

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal
