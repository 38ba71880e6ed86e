"""A Channel sends pickles over a socket. Arrays are sent from their own memory, with no copy."""

import pickle
import selectors
import socket
from typing import Any

_MOST_AT_ONCE = 2**30  # macOS refuses a call for 2 GiB or more


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # even if the user called `socket.setdefaulttimeout`
        self._socket = end

    def send(self, message: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, 5, buffer_callback=buffers.append)
        parts = [memoryview(body), *(buffer.raw() for buffer in buffers)]
        sizes = [len(parts), *map(len, parts)]
        self._socket.sendall(b"".join(size.to_bytes(8) for size in sizes))
        for part in parts:
            for at in range(0, len(part), _MOST_AT_ONCE):
                self._socket.sendall(part[at : at + _MOST_AT_ONCE])

    def receive(self) -> Any:
        sizes = [int.from_bytes(self._read(8)) for _ in range(int.from_bytes(self._read(8)))]
        body, *buffers = map(self._read, sizes)
        return pickle.loads(body, buffers=buffers)

    def poll(self, seconds: float) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            return bool(selector.select(seconds))

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest[:_MOST_AT_ONCE])):
                raise EOFError
            rest = rest[count:]
        return data
