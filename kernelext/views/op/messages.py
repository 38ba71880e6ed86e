"""These are the messages that an operator's page and the index of operators are sent."""

from typing import Literal, NamedTuple

from msgspec import Struct

from kernelext.model import Finding
from kernelext.views.messages import Listing


class Sample(Struct):
    listing: Listing | None


class Handling(Struct):
    kind: str
    note: str
    listing: Listing | None


class Rule(Struct):
    name: str
    present: bool
    note: str
    listing: Listing | None


class Shown(Struct):
    """A Shown is the text of one stage, with the call that was compiled to get it."""

    listing: Listing
    call: Listing | None


class Page(Struct):
    """A Page describes one operator. A part that is yet to be computed is None."""

    name: str
    kind: str
    schema: str
    overloads: list[tuple[str, str]]  # name and schema
    facts: list[tuple[str, tuple[str, ...]]]
    doc: list[tuple[str, str]]  # "prose" or "code", and its text
    doc_of: str
    findings: tuple[Finding, ...]
    opens_on: str
    own_call: bool
    sample: Sample | None
    inductor: Handling | Literal[False] | None  # False if Inductor never sees the operator
    rules: list[Rule]
    stages: list[tuple[str, str, Shown | None]]  # name, caption and text


class Listed(NamedTuple):
    """This is one row of the index."""

    name: str
    framework: str
    summary: str
    functions: tuple[str, ...]  # those that it does the work of, under another name


Opening = Page | list[Listed]
