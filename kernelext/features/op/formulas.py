"""This module rewrites a docstring's LaTeX as plain text. A command that it doesn't know stays."""

import re
import textwrap
import unicodedata

_INLINE = re.compile(r":math:`([^`]*)`")
_DISPLAY = re.compile(r"^( *)\.\. math ?::(.*(?:\n(?: *\n)*\1 +\S.*)*)", re.MULTILINE)
_TOKEN = re.compile(r"\\[A-Za-z]+|\\.|.")
_GREEK = re.compile(r"\\(?:var)?([A-Za-z]+)")
_PAIRS = r"""
    times × cdot · ast * * * otimes ⊗ oplus ⊕ odot ⊙ pm ± wedge ∧ vee ∨ neg ¬ in ∈ notin ∉ sim ~
    leq ≤ le ≤ geq ≥ ge ≥ neq ≠ ne ≠ approx ≈ equiv ≡ ll ≪ gg ≫ lt < gt > to → rightarrow →
    leftarrow ← mapsto ↦ forall ∀ infty ∞ partial ∂ nabla ∇ sum ∑ prod ∏ int ∫ top ⊤ digamma ϝ
    dots … ldots … cdots ⋯ vdots ⋮ ddots ⋱ lfloor ⌊ rfloor ⌋ lceil ⌈ rceil ⌉ langle ⟨ rangle ⟩
    vert | lvert | rvert | mid | | ‖ Vert ‖ lVert ‖ rVert ‖ lbrace { rbrace } { { } } _ _ % % & &
""".split()  # noqa: RUF001, SIM905
_FUNCTIONS = "exp log ln max min sup inf det arg lim sin cos tan sinh cosh tanh arctan"
_GAP = "\0"  # ends a script, and becomes a space before a name or a bracket
_EDGE = "\2"  # ends a word, and becomes a space between two words
_WIDE = "\1"  # a space that is never merged with its neighbours
_SYMBOLS = {
    **dict(zip(_PAIRS[::2], _PAIRS[1::2], strict=True)),
    **{name: _EDGE + name + _EDGE for name in _FUNCTIONS.split()},
    **dict.fromkeys(("limits", "displaystyle", "big", "Big", "bigg", "Bigg", "!"), ""),
    **dict.fromkeys(" ,:;", " "),
    **dict.fromkeys(("quad", "qquad"), _WIDE * 3),
    **dict.fromkeys(("bmod", "mod"), " mod "),
    "\\": "\n",
}
_STYLES = re.compile(r"\\(math(rm|it|bf|sf|tt|cal|bin|rlap|bb)|operatorname|boldsymbol)")
_SETS = dict(zip("CNQRZ", "ℂℕℚℝℤ", strict=True))  # noqa: RUF001
_ACCENTS = {r"\bar": "\u0304", r"\overline": "\u0305", r"\hat": "\u0302", r"\tilde": "\u0303"}
_SCRIPTS = {
    "_": dict(zip("0123456789+-=ijkmnt", "₀₁₂₃₄₅₆₇₈₉₊₋₌ᵢⱼₖₘₙₜ", strict=True)),
    "^": dict(zip("0123456789+-inTH*", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁱⁿᵀᴴ*", strict=True)),
}
_FRACTIONS = (r"\frac", r"\dfrac", r"\tfrac")
_BRACKETS = {"cases": "{}", "bmatrix": "[]", "pmatrix": "()", "vmatrix": "||"}
_ENDS_A_TERM = {*"+-=<>,.)]}&", "\\\\", r"\right", r"\end", r"\leq", r"\geq", r"\qquad"}


def spelled_out(doc: str) -> str:
    """Turn each `:math:` role into inline code, and each `math` directive into a code block."""

    def block(match: re.Match[str]) -> str:
        indent, body = match[1], re.sub(r"(?m)^ *:(label|nowrap):.*", "", match[2])
        text = textwrap.indent(plain(re.sub(r"\n *\n", r"\\\\", body)), f"{indent}  ")
        return f"\n{indent}.. code::\n{text}\n"

    def inline(match: re.Match[str]) -> str:
        return f"`{'; '.join(map(str.strip, plain(match[1]).splitlines()))}`"

    return _INLINE.sub(inline, _DISPLAY.sub(block, doc))


def plain(latex: str) -> str:
    tokens = _TOKEN.findall(" ".join(latex.split()))[::-1]
    text = re.sub(rf"(?<=[^\W_]){_EDGE}+(?=\w)", " ", _until("", tokens)).replace(_EDGE, "")
    text = re.sub(rf"{_GAP}+(?=[\w(])", " ", text).replace(_GAP, "")
    text = re.sub(r"(?<=[(\[⌊⌈]) | (?=[)\]⌋⌉])", "", re.sub(" +", " ", text))
    return "\n".join(filter(None, map(str.strip, text.split("\n")))).replace(_WIDE, " ")


def _until(end: str, tokens: list[str]) -> str:
    """Convert tokens up to `end`. They are in reverse order, so that the next is popped."""
    text = ""
    while tokens and (token := tokens.pop()) != end:
        if token == r"\over":
            return f"({_grouped(text)}/{_grouped(_until(end, tokens))})"
        part = _converted(token, tokens)
        if token in _FRACTIONS:
            following = next((each for each in reversed(tokens) if each != " "), "}")
            is_clear = following in _ENDS_A_TERM and not text.rstrip().endswith("/")
            part = _EDGE + part if is_clear else f"({part})"
        if token in _SCRIPTS:
            text = text.rstrip(f" {_EDGE}" + _GAP * (token == "^"))
        text += part
    return text


def _argument(tokens: list[str]) -> str:
    while tokens and tokens[-1] == " ":
        tokens.pop()
    return _converted(tokens.pop(), tokens) if tokens else ""


def _converted(token: str, tokens: list[str]) -> str:
    if token == "{":
        return _until("}", tokens)
    if token in _SCRIPTS:
        small, script = _SCRIPTS[token], _argument(tokens)
        if set(tight := script.replace(" ", "").replace(_EDGE, "")) <= small.keys():
            return "".join(map(small.__getitem__, tight)) + _EDGE * (len(tight) > 1)
        return token + _grouped(script) + _GAP
    if token in _FRACTIONS:
        return f"{_grouped(_argument(tokens))}/{_grouped(_argument(tokens))}"
    if token == r"\sqrt" and tokens[-1:] != ["["]:
        return f"{_EDGE}sqrt({_argument(tokens)})"
    if token in (r"\left", r"\right"):
        return _argument(tokens).replace(".", "")
    if token == r"\begin":
        return _environment(_argument(tokens), tokens)
    if token in _ACCENTS:
        return "".join(each + _ACCENTS[token] * each.isalpha() for each in _argument(tokens))
    if token.startswith(r"\text"):
        return _EDGE + _verbatim(tokens) + _EDGE
    if _STYLES.fullmatch(token):
        text = _argument(tokens)
        return _SETS.get(text, text) if token == r"\mathbb" else text
    if token[0] != "\\" or token == "\\":
        return {"~": " ", "&": "\t"}.get(token, token)
    if (symbol := _SYMBOLS.get(token[1:], _greek(token))) is not None:
        return symbol
    while tokens[-1:] == ["{"]:
        token += f"{{{_argument(tokens)}}}"
    return token


def _verbatim(tokens: list[str]) -> str:
    r"""Convert the argument of `\text`, in which an underscore is no subscript."""
    depth = 0
    for at in reversed(range(len(tokens))):
        depth += (tokens[at] == "{") - (tokens[at] == "}")
        if depth <= 0:
            break
        tokens[at] = r"\_" if tokens[at] == "_" else tokens[at]
    return _argument(tokens)


def _environment(name: str, tokens: list[str]) -> str:
    if name == "array":
        _argument(tokens)  # how its columns are aligned
    body = _until(r"\end", tokens)
    _argument(tokens)
    if name not in _BRACKETS:
        return body.replace("\t", " ")
    rows = (re.sub(r" *\t *", _WIDE * 3, row.strip()) for row in body.split("\n") if row.strip())
    opening, closing = tuple(_BRACKETS[name])
    return "\n".join([opening, *(_WIDE * 2 + row for row in rows), closing])


def _grouped(text: str) -> str:
    """Put brackets around anything but a number, a name, or a name with its arguments."""
    text = text.strip(f" {_EDGE}{_GAP}")
    return (
        text if re.fullmatch(rf"[\d.]+|[^\W\d]\w*({_EDGE}?\([^()]*\))?|\S", text) else f"({text})"
    )


def _greek(token: str) -> str | None:
    if not (match := _GREEK.fullmatch(token)):
        return None
    case, letter = "CAPITAL" if match[1][0].isupper() else "SMALL", match[1].upper()
    try:
        return unicodedata.lookup(f"GREEK {case} LETTER {letter.replace('LAMBDA', 'LAMDA')}")
    except KeyError:
        return None
