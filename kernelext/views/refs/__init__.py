"""Views of a timeline of Refs."""

from typing import Any

from kernelext.model.refs import Refs
from kernelext.views.display import show_twice
from kernelext.views.refs.static import refs_html, refs_text


def show_refs(refs: Refs) -> None:
    def widget(mark: str) -> Any:
        from kernelext.views.refs.widget import TimelineView

        return TimelineView(refs, twin=mark)

    if refs.events:
        show_twice(refs, "timeline", refs_text, refs_html, widget)
    else:
        print(refs_text(refs))
