"""This module plots the memory that is alive at each operation."""

from typing import Any

from kernelext.model.costs import Memory


def plot(memory: Memory, ax: Any = None) -> Any:
    from matplotlib import pyplot, ticker

    ax = ax or pyplot.subplots(figsize=(7, 2.5))[1]
    ax.stairs(memory.curve, fill=True)
    ax.yaxis.set_major_formatter(ticker.EngFormatter("B"))
    ax.set(xlabel="operation", ylabel="alive")
    return ax
