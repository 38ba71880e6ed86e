"""An operator's page and the index, as text, static HTML and a widget."""

from typing import Any

from kernelext.model.op import Index, Op
from kernelext.views.display import show_twice
from kernelext.views.op import static, text


def show_op(op: Op) -> None:
    show_twice(op, "operator", text.op_text, static.op_html, lambda mark: op_widget(op, mark))


def show_index(index: Index) -> None:
    show_twice(index, "index", text.index_text, static.index_html, lambda m: op_widget(index, m))


def op_widget(result: Op | Index, mark: str = "") -> Any:
    from kernelext.views.op.widget import OpView  # a script never loads the widget stack

    return OpView(result, mark)
