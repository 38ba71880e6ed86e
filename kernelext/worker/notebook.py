"""In the helper: calls back into the notebook, which is waiting for its request's result."""

from typing import Any

from kernelext.worker.channel import Channel

channel: Channel


def call(function: str, *args: Any) -> Any:
    channel.send(("call", (function, args)))
    return channel.receive()
