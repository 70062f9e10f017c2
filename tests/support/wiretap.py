"""What someone on the cable of a test's own network can do: record packets, and alter records."""

import contextlib
import socket
import threading

from plait.runtime.hosts import PeerInfo

_EVERY_PROTOCOL = socket.htons(3)
_TLS_HEADER_BYTES = 5
_captured = {}


def start_capture(_, interface):
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, _EVERY_PROTOCOL)
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
    tap.bind((interface, 0))
    tap.settimeout(0.05)
    packets, is_over = [], threading.Event()

    def record():
        with tap:
            while True:
                try:
                    packets.append(tap.recv(1 << 17))
                except TimeoutError:
                    if is_over.is_set():
                        return

    (thread := threading.Thread(target=record, daemon=True)).start()
    _captured[interface] = packets, is_over, thread


def end_capture(_, interface):
    packets, is_over, thread = _captured.pop(interface)
    is_over.set()
    thread.join()
    return b"".join(packets)


class _Flow:
    """One direction of a connection. `mischief` makes of each record those that go on."""

    def __init__(self, source, sink, mischief):
        self.mischief = mischief or (lambda record: [record])
        self.carried = 0
        threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError), source.makefile("rb") as stream:
            while header := stream.read(_TLS_HEADER_BYTES):
                record = header + stream.read(int.from_bytes(header[3:]))
                self.carried += len(record)
                sink.sendall(b"".join(self.mischief(record)))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


_inward, _outward = [], []


def stand_in_front(_, make_mischief=None):
    """Before `init`: this rank announces the port of a proxy, in place of its own."""
    usual = PeerInfo.of_this_process

    def serve(listener, behind):
        while True:
            caller, rank = listener.accept()[0], socket.create_connection(behind)
            for end in (caller, rank):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _inward.append(_Flow(caller, rank, make_mischief and make_mischief()))
            _outward.append(_Flow(rank, caller, None))

    def announce(socket_name, ip, port, cpu):
        listener = socket.create_server((ip, 0))
        threading.Thread(target=serve, args=(listener, (ip, port)), daemon=True).start()
        return usual(socket_name, ip, listener.getsockname()[1], cpu)

    PeerInfo.of_this_process = announce


def meddle(g, make_mischief, volumes):
    """Alter what rank 0 sends to rank 1, on connections whose volume so far is in `volumes`."""
    for flow in _inward if g.rank else _outward:
        if flow.carried in volumes:
            flow.mischief = make_mischief()
