"""How a process that is not a rank calls at one's door. native/control/door.hpp answers."""

from __future__ import annotations

import contextlib
import enum
import socket
import struct
import time

from plait import _engine
from plait.errors import Error, MismatchError, PeerError, Timeout, UsageError
from plait.runtime import keyfile, keys
from plait.runtime.channel import Channel, Corrupt, TooLong, WrongKey, is_same_user
from plait.runtime.door import Address, Pass
from plait.utils.interfaces import family, is_loopback

_VERSION = 1
_REQUEST = struct.Struct("<HB?Q32s")  # the version, the wish, whether a key is shown, the door, it
_GRANTED, _WRONG_KEY, _BUSY = b"\0", b"\1", b"\3"
_PAUSE_SECONDS = 0.05
_CONNECT_SECONDS = 3600.0


class Wish(enum.IntEnum):
    DIRECTORY = 0
    REPORT = 1
    JOIN = 2


def dial(address: str, secret: str, deadline: float) -> Channel:
    """Return a private channel to that member, which `Door.accept` hands to it."""
    return _call(Address.parse(address), Wish.JOIN, _pass_of(secret), deadline)[0]


def read_directory(address: str, secret: str, deadline: float) -> tuple[Pass, list[bytes]]:
    """Return what lets one ask the ranks of that member's job, and each one's `PeerInfo`."""
    channel, answer = _call(Address.parse(address), Wish.DIRECTORY, _pass_of(secret), deadline)
    channel.close()
    return Pass.of_observer(answer[: keys.KEY_BYTES]), answer[keys.KEY_BYTES :].split(b"\n")


def read_report(address: str, observer: Pass, deadline: float) -> bytes:
    channel, answer = _call(Address.parse(address), Wish.REPORT, observer, deadline)
    channel.close()
    return answer


def _pass_of(secret: str) -> Pass | None:
    return Pass.of_secret(secret) if secret else None


def _call(address: Address, wish: Wish, own: Pass | None, deadline: float) -> tuple[Channel, bytes]:
    started = time.monotonic()
    while True:
        try:
            with contextlib.ExitStack() as stack:
                channel = _connect(stack, address, wish, deadline)
                answer = _ask(channel, address, wish, own, deadline)
                if answer[:1] == _GRANTED:
                    stack.pop_all()
                    return channel, answer[1:]
            if answer[:1] == _WRONG_KEY:
                raise _refusal(address, own)
            if answer[:1] != _BUSY:
                raise _nobody(address, "another process has its port")
        except Error:  # a Timeout is also an OSError
            raise
        except WrongKey:
            raise _refusal(address, own) from None
        except (Corrupt, TooLong) as error:
            raise Error(f"the link to the rank at {address} has failed: {error}") from None
        except (EOFError, TimeoutError, BlockingIOError, BrokenPipeError, ConnectionResetError):
            pass  # a crowded door hangs up, and one that has closed refuses the next try
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                raise _nobody(address, "it does not listen there") from None
            raise Timeout(f"cannot reach the rank at {address}: {error.strerror}", []) from None
        if (now := time.monotonic()) + _PAUSE_SECONDS >= deadline:
            raise Timeout(
                f"the rank at {address} did not answer within {now - started:.1f} s: "
                "it is stopped, or cut off from the network",
                [],
            )
        time.sleep(_PAUSE_SECONDS)


def _connect(stack: contextlib.ExitStack, address: Address, wish: Wish, deadline: float) -> Channel:
    near = stack.enter_context(socket.socket(socket.AF_UNIX))
    near.setblocking(False)
    is_near = False
    with contextlib.suppress(ConnectionRefusedError):
        near.connect(f"\0{address.socket_name}")
        is_near = True
        if is_same_user(near):
            return Channel(near, ip=address.ip)
        if wish is Wish.JOIN:
            raise MismatchError(
                f"the rank at {address} runs on this host as another user, "
                "and the ranks of one host must have the same"
            )
    near.close()
    far = stack.enter_context(socket.socket(family(address.ip)))
    far.settimeout(min(max(deadline - time.monotonic(), _PAUSE_SECONDS), _CONNECT_SECONDS))
    far.connect((address.ip, address.port))
    # A door of this host has a Unix socket too. So it is closing, or another process has its port.
    if not is_near and far.getsockname()[0] == far.getpeername()[0]:
        raise ConnectionRefusedError
    return Channel(far)


def _ask(
    channel: Channel, address: Address, wish: Wish, own: Pass | None, deadline: float
) -> bytes:
    shown = own.key if own and channel.is_local else b""
    if not channel.is_local:
        channel.secure(_engine.TlsSession.client(*(own or _pass_of_key_file(address))))
    channel.post(_REQUEST.pack(_VERSION, wish, bool(shown), address.door, shown))
    return channel.receive(deadline)


def _pass_of_key_file(address: Address) -> Pass:
    """One that is made now could not be the job's."""
    try:
        if content := keyfile.secret(make=False):
            return Pass.of_key_file(content)
    except UsageError as error:
        raise UsageError(str(error).removeprefix("init: ")) from None
    raise _refusal(address, None)


def _refusal(address: Address, own: Pass | None) -> MismatchError:
    if own:
        return MismatchError(
            f"the rank at {address} refused the key: set PLAIT_SECRET to the job's secret, or "
            "unset it if the job was given none"
        )
    return MismatchError(
        f"the rank at {address} needs the job's key: set PLAIT_SECRET to the job's secret. If it "
        "was given none, run this on that rank's host as the job's user, or on a host with the "
        "key file ~/.plait-key that the job has"
    )


def _nobody(address: Address, finding: str) -> PeerError:
    hint = ""
    if is_loopback(address.ip):
        hint = ", or runs on another host, where it needs PLAIT_INTERFACE to listen beyond loopback"
    return PeerError(f"no rank answers at {address}, as {finding}: it has ended{hint}", [])
