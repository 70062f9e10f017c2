"""plait's errors, as classes that code written for Gloo catches too."""

from __future__ import annotations

from torch.distributed import DistBackendError

from plait import errors


class Error(errors.Error, DistBackendError):
    pass


class UsageError(errors.UsageError, Error):
    pass


class MismatchError(errors.MismatchError, Error):
    pass


class PeerError(errors.PeerError, Error):
    pass


class Timeout(errors.Timeout, Error):
    pass


def for_torch(error: errors.Error) -> errors.Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, errors.Timeout):
        # Programs tell Gloo's timeouts by these words.
        return Timeout(f"[plait] Timed out waiting: {error}", error.ranks)
    if isinstance(error, errors.PeerError):
        return PeerError(str(error), error.ranks)
    if isinstance(error, errors.MismatchError):
        return MismatchError(str(error))
    return UsageError(str(error)) if isinstance(error, errors.UsageError) else Error(str(error))
