"""A network on loopback that does to datagrams what a test tells it to."""

import socket
import threading

from plait.runtime.multicast import sockets

_LOOPBACK = "127.0.0.1"


class Relay:
    """Ranks send to it, and it multicasts whatever `mischief` makes of each datagram."""

    def __init__(self):
        self.mischief = lambda datagram: [datagram]
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        self._socket.setsockopt(
            socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(_LOOPBACK)
        )
        self._socket.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 0)
        self._socket.bind((_LOOPBACK, 0))
        self.port = self._socket.getsockname()[1]
        self.station = "239.192.0.1", self.port
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        while datagram := self._socket.recv(1 << 16):
            for each in self.mischief(datagram):
                self._socket.sendto(each, self.station)

    def close(self):
        self._socket.sendto(b"", (_LOOPBACK, self.port))
        self._thread.join()
        self._socket.close()


def divert(_, station, relay_port):
    """All groups get one address, so that each also hears the others' datagrams."""
    usual_station, usual_sender = sockets.Station.of, sockets.Sockets._sender

    def sender(self, echoes):
        diverted = usual_sender(self, echoes)
        diverted.connect((_LOOPBACK, relay_port))
        return diverted

    sockets.Station.of = lambda *given: sockets.Station(*station, usual_station(*given).number)
    sockets.Sockets._sender = sender
    sockets.Sockets.datagram_bytes = 1472
