"""Views of a timeline of Refs."""

from html import escape
from typing import Any

from kernelext.model.refs import Refs
from kernelext.views.display import card_widget, show_twice
from kernelext.views.refs.static import refs_html, refs_text


def show_refs(refs: Refs) -> None:
    if refs.events:
        show_twice(refs, "timeline", refs_text, refs_html, lambda mark: refs_widget(refs, mark))
    else:
        print(refs_text(refs))


def refs_widget(refs: Refs, mark: str = "") -> Any:
    from kernelext.views.refs.widget import TimelineView

    if not refs.events:
        return card_widget(f"<div>{escape(refs_text(refs))}</div>")
    return TimelineView(refs, mark)
