"""This module times a collective, as a ring over the cards' links. Nothing here is fitted."""

from collections.abc import Iterable

from kernelext.analysis.timing.machine import MICROSECOND, Cost, Machine
from kernelext.model.work import Exchange
from kernelext.targets.card import Card

_SHARE = 0.75  # of a link's bandwidth
_HOP = 2 * MICROSECOND
_NETWORK = 50  # GB/s. Most clusters give each card an adapter of 400 Gbit/s.
_SENT_WHOLE = ("broadcast", "reduce", "send", "receive", "collective-")


def cost(exchange: Exchange, machine: Machine) -> Cost:
    return Cost(seconds(exchange, machine.card), "communication", "collectives")


def seconds(exchange: Exchange, card: Card) -> float:
    collective, nbytes, devices = exchange[:3]
    hops = (devices - 1) * (2 if collective == "all-reduce" else 1)  # it scatters, then gathers
    sent = nbytes * hops / devices
    if collective.startswith(_SENT_WHOLE) and collective != "reduce-scatter":
        hops, sent = 1, nbytes * (devices > 1)
    sending = sent / card.link_gigabytes_per_second
    if near := _near(exchange):
        # Rings leave a machine through each of its members' adapters. In an all-to-all, each card
        # sends its own pieces.
        leaving = nbytes * (1 - near / devices) if collective == "all-to-all" else sent / near
        sending = max(sending, leaving / _NETWORK)
    return hops * _HOP + sending / (1e9 * _SHARE)


def assumed(exchanges: Iterable[Exchange], card: Card) -> str:
    """Return sentences on what the times of these collectives assume."""
    link = (
        f"A collective is taken to be a ring that reaches {_SHARE:.0%} of the cards' link, "
        f"which carries {card.link_gigabytes_per_second} GB/s each way."
    )
    network = (
        " Some groups span several machines, where each card is taken to have a network adapter "
        f"of {_NETWORK} GB/s."
    )
    return link + network * any(map(_near, exchanges))


def _near(exchange: Exchange) -> int:
    """Return how many of a group's cards are in one machine, or 0 if all of them are."""
    return 0 if exchange.per_machine == exchange.devices else exchange.per_machine or 0
