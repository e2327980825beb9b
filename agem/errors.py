"""Failures that users can act on. Each message names its cause in one line."""


class AgemError(Exception):
    exit_code = 1
    record: object = None
    """The record of the run that this ended, if any."""


class UsageError(AgemError):
    """Bad arguments or a bad config."""

    exit_code = 2


class BadImage(AgemError):
    """The bytes were read, and they are not a usable picture."""


class NotAnImage(BadImage):
    """No decoder recognises the bytes."""


class ReadError(AgemError):
    """The bytes could not be read, which says nothing about the picture."""


class StoreError(AgemError):
    """The store cannot be read or written."""


class DamagedArtifact(StoreError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        return f"{self.path} in the store is {self.problem}; run `agem verify`, then `agem index` to rebuild it"


class CommitConflict(StoreError):
    """Another run committed first. Nothing of this commit is visible."""


class CommitUnknown(StoreError):
    """The store stopped answering during a commit, which may have gone through."""


class GateRefused(AgemError):
    """The candidate snapshot failed its audit."""


def describe(error: BaseException) -> str:
    """One line for a foreign exception."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(str(text).split()) or type(error).__name__
