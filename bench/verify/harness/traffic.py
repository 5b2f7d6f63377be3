"""The bytes that this process has really sent, as the kernel counts them on its TCP connections."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

# In Linux's struct tcp_info, since 4.19: tcpi_notsent_bytes, tcpi_bytes_sent and tcpi_bytes_retrans.
_TCP_INFO = struct.Struct("=144xI52xQQ")


class Traffic:
    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []

    def find_connections(self) -> None:
        self.close()
        for entry in list(Path("/proc/self/fd").iterdir()):
            with suppress(OSError):
                if str(entry.readlink()).startswith("socket:"):
                    found = socket.socket(fileno=os.dup(int(entry.name)))
                    if found.family in (socket.AF_INET, socket.AF_INET6) and found.type == socket.SOCK_STREAM:
                        self._sockets.append(found)
                    else:
                        found.close()

    def bytes_sent(self) -> int | None:
        """Since the connections were opened. None where the kernel does not say."""
        total = 0
        for connection in self._sockets:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            if len(info) < _TCP_INFO.size:
                return None
            queued, sent, sent_again = _TCP_INFO.unpack(info)
            total += queued + sent - sent_again
        return total

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()
