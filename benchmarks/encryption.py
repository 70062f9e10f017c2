"""Time encrypted collectives between two hosts, by turns with what they may be compared to.

    python benchmarks/netlab.py --hosts 2 -- python benchmarks/encryption.py

`clear` is plait with PLAIT_ENCRYPT=off, and Gloo is in the clear too. The limit is what the cipher
and the socket together allow one thread: the time of a bare exchange of the call's bytes, and that
of OpenSSL's AES-128-GCM on cached data for all that a rank sends and receives. Long calls are
bound by the cipher, and by the copies that TLS makes on each side of it.
"""

import _ssl
import argparse
import contextlib
import ctypes
import os
import socket
import statistics
import time
from collections.abc import Callable

import numpy as np
from harness import emit
from line_rate import call_of, case

import plait
from plait.bench.plan import parse_bytes

PIECE_BYTES = 256 << 10
BYTES_A_TURN, MOST_CALLS_A_TURN = 16 << 20, 500


def cipher_seconds_per_byte() -> float:
    library, piece = ctypes.CDLL(_ssl.__file__), ctypes.create_string_buffer(PIECE_BYTES)
    library.EVP_CIPHER_CTX_new.restype = library.EVP_aes_128_gcm.restype = ctypes.c_void_p
    context, written = ctypes.c_void_p(library.EVP_CIPHER_CTX_new()), ctypes.c_int()
    cipher = ctypes.c_void_p(library.EVP_aes_128_gcm())
    library.EVP_EncryptInit_ex(context, cipher, None, bytes(16), bytes(12))
    times = []
    for _ in range(200):
        start = time.perf_counter()
        library.EVP_EncryptUpdate(context, piece, ctypes.byref(written), piece, PIECE_BYTES)
        times.append(time.perf_counter() - start)
    return statistics.median(times) / written.value


def connect(g: plait.Group) -> socket.socket:
    master = os.environ["MASTER_ADDR"]
    if g.rank == 0:
        with socket.create_server((master, 0)) as listener:
            g.broadcast(np.array([listener.getsockname()[1]]))
            peer = listener.accept()[0]
    else:
        peer = socket.create_connection((master, int(g.broadcast(np.array([0]))[0])))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    peer.setblocking(False)
    return peer


def exchange(peer: socket.socket, outgoing: memoryview, incoming: memoryview) -> None:
    while outgoing or incoming:
        with contextlib.suppress(BlockingIOError):
            if outgoing:
                outgoing = outgoing[peer.send(outgoing[:PIECE_BYTES]) :]
        with contextlib.suppress(BlockingIOError):
            if incoming:
                incoming = incoming[peer.recv_into(incoming[:PIECE_BYTES]) :]


def traffic(rank: int, op: str, nbytes: int) -> tuple[int, int]:
    """The bytes that this rank must send, and receive."""
    if op == "broadcast":
        return (0, nbytes) if rank else (nbytes, 0)
    return (nbytes, nbytes) if op == "allreduce" else (nbytes // 2, nbytes // 2)


def by_turns(g: plait.Group, calls: dict[str, Callable], repeats: int, rounds: int) -> dict:
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            g.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            seconds = np.array([(time.perf_counter() - start) / repeats])
            times[name].append(g.allreduce(seconds, op="max")[0])
    return {name: statistics.median(each) for name, each in times.items()}


def compare(groups: dict, peer: socket.socket, op: str, nbytes: int, rounds: int) -> None:
    g = groups["clear"]
    x, expected = case(g, op, nbytes // 4)
    y = np.empty_like(expected)
    calls = {name: call_of(group, "plait", op, x, y) for name, group in groups.items()}
    calls["gloo"] = call_of(g, "gloo", op, x, y)
    for name, call in calls.items():
        y[:] = x if op in ("allreduce", "broadcast") else -1
        call()
        if not np.array_equal(y, expected):
            raise SystemExit(f"rank {g.rank}: {name} gave a wrong {op}")
    y[:] = 0  # or repeated sums would overflow
    sent, received = traffic(g.rank, op, nbytes)
    outgoing, incoming = (np.ones(count, "u1").data for count in (sent, received))
    calls["socket"] = lambda: exchange(peer, outgoing, incoming)
    times = by_turns(g, calls, min(max(BYTES_A_TURN // nbytes, 1), MOST_CALLS_A_TURN), rounds)
    per_byte = cipher_seconds_per_byte()
    times["limit"] = times.pop("socket") + (sent + received) * per_byte
    if g.rank == 0:
        seconds = {f"{name}_s": each for name, each in times.items()}
        emit(op=op, bytes=nbytes, **seconds, cipher_gb_s=1e-9 / per_byte)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", default="allreduce,allgather,broadcast")
    parser.add_argument("--sizes", default="8,1K,1M,8M,64M", help="of the whole vector")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch.distributed as dist

    dist.init_process_group("gloo")
    if dist.get_world_size() != 2:
        raise SystemExit("this needs two ranks, on a host each")
    with plait.init(encrypt="auto") as private, plait.init(encrypt="off") as g, connect(g) as peer:
        for op in options.ops.split(","):
            for size in options.sizes.split(","):
                groups = {"encrypted": private, "clear": g}
                compare(groups, peer, op, parse_bytes(size), options.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
