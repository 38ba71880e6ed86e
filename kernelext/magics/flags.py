"""This module splits a magic's line into flags and, for a line magic, verbatim Python."""

import argparse
import ast
import re
import warnings
from typing import Any

from kernelext.support.errors import UsageError, unknown

# This matches one word, in which quotes may hold spaces: --wrt params['a b']
_WORD = re.compile(r"""\s*((?:[^\s'"]|'[^']*'|"[^"]*")+)""")


def parse(
    parser: argparse.ArgumentParser, line: str, has_code: bool
) -> tuple[argparse.Namespace, str]:
    """Return the parsed flags, and the code after them."""
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    positional = next((a for a in parser._actions if not a.option_strings), None)
    words: list[str] = []
    rest = line.strip()
    while (match := _WORD.match(rest)) and not rest.startswith("#"):
        word, after = match[1], rest[match.end() :].lstrip()
        flag, equals, value = word.partition("=")
        if word == "--":
            rest = after
            break
        if flag in actions:
            if actions[flag].nargs != 0:
                value, after = _value(flag, f"{value} {after}" if equals else after)
                word = f"{flag}={value}"
        elif word.startswith("--") or (word.startswith("-") and not (has_code and parsed(rest))):
            raise unknown("flag", flag, actions)
        elif positional and (not has_code or _names_a_device(word, after, rest)):
            positional = None
        else:
            break
        words.append(word)
        rest = after
    if rest and not has_code and not rest.startswith("#"):
        raise UsageError(f"Unexpected {rest!r}. A cell magic's code goes on the lines below it.")
    return parser.parse_args(words), rest


def _value(flag: str, rest: str) -> tuple[str, str]:
    """Return the flag's value, which `rest` starts with, and what follows it."""
    value = ""
    while not value or value.endswith(","):  # people write `--wrt x, w`
        match = _WORD.match(rest)
        if match is None or match[1].startswith("-"):
            raise UsageError(f"{flag} needs a value.")
        value, rest = value + match[1], rest[match.end() :].lstrip()
    return value, rest


def _names_a_device(word: str, after: str, whole: str) -> bool:
    """Say whether a word is a device, as in `%run_on cpu -x`, whose whole line is Python too."""
    if re.fullmatch(r"(cpu|cuda|mps|lazy)(:\d+)?", word):
        return True
    could_be = re.fullmatch(r"\w+(:\w+)?", word) and after
    return bool(could_be and not parsed(whole) and (parsed(after) or after.startswith("-")))


def parsed(text: str, mode: str = "exec") -> Any:
    """Return the syntax tree of some text, or None if it isn't Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode=mode)
    except SyntaxError:
        return None
