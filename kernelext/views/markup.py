"""The parts that static views are made of: style sheets, prose, pictures and rows to select."""

import base64
import functools
import io
import json
import re
from html import escape
from pathlib import Path
from typing import Any

# With no colour of its own, it suits any theme, and an untrusted notebook.
SMALL = "font-size:12px;opacity:0.75"
_COMMENTS_AND_INDENTS = re.compile(r"/\*.*?\*/|\n\s*", re.DOTALL)


@functools.cache
def style(*sheets: str) -> str:
    """For an element of class `kx-card`, with a view's own style sheets."""
    folder = Path(__file__).parent
    css = "".join((folder / name).read_text("utf-8") for name in ("code.css", *sheets))
    return f"<style>{_COMMENTS_AND_INDENTS.sub('', css)}</style>"


def prose(message: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(message))


def image(figure: Any, description: str, width: int = 400, dpi: int = 160) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=dpi, transparent=True, metadata={"Software": None})
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img width="{width}" alt="{description}" src="data:image/png;base64,{data}">'


def selectable(**selection: object) -> str:
    """The attribute with which a click in a `Card` selects an element."""
    return f' data-select="{escape(json.dumps(selection))}"'
