"""Every result as an ordinary ipywidget."""

from types import SimpleNamespace

import ipywidgets
import numpy as np
import pytest
from made_up import MARKUP, WIDGET, make_trace
from traitlets import TraitError

import kernelext
from kernelext.model import Check, CheckRow, Device, Devices, Run, Source
from kernelext.model.bench import Bench, BenchRow
from kernelext.model.shader import Definition, Shader
from kernelext.support.errors import UsageError
from kernelext.views import live

CHECK = Check("jax", (CheckRow("cpu", "match"), CheckRow(MARKUP, "unavailable")), (), ())
TIMES = tuple(BenchRow(mode, "cpu:0", 1, (1, 1), 5, 0) for mode in ("eager", "compiled"))
SOURCE = Source("", ((1, "kernel void f() {}"),))


@pytest.fixture
def outputs(monkeypatch):
    """Those of a Jupyter kernel whose front end sends no cell ids."""
    sent = []
    shell = SimpleNamespace(kernel=SimpleNamespace(get_parent=dict))
    monkeypatch.setattr(live, "get_ipython", lambda: shell)
    monkeypatch.setattr(
        "kernelext.views.outputs.publish_display_data", lambda data, **_: sent.append(data)
    )
    yield sent
    live.close_all()


@pytest.mark.parametrize(
    ("result", "rows"),
    [
        (CHECK, 2),
        (Bench("jax", TIMES, (), (make_trace(),)), 2),
        (Devices((Device("jax", "cpu:0", "CPU"),), ()), 1),
        (Shader(SOURCE, [Definition("f", (), range(1, 2))], {}, True), 1),
        (Run("jax", "cpu:0", "eager", 0, 1), 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_cards_selection_is_one_of_its_rows(result, rows):
    widget, seen = result.widget(), []
    card = getattr(widget, "children", [widget])[0]
    assert card.html.count("data-select") == rows and "<img src" not in card.html
    assert widget.selection == {}
    widget.observe(lambda change: seen.append(change.new), "selection")
    for row in range(rows):
        card.set_state({"selection": {"row": row}})  # as the browser does
    with pytest.raises(TraitError, match="The selection is"):
        widget.selection = {"row": rows}
    assert seen == [{"row": row} for row in range(rows)]
    widget.close()
    assert card.comm is None


@pytest.mark.parametrize(
    ("cell", "right", "wrong"),
    [
        ("%sparse w", {"slot": 15}, {"slot": 16}),
        ("%refs jax.new_ref(x)[0]", {"event": 0}, {"event": "last"}),
        ("%refs x + 1", {}, {"event": 0}),
        ("%op sin", {"tab": "jvp"}, {"stage": "jvp"}),
        ("%op sin", {"op": "sin", "tab": "batching"}, {"tab": "nothing"}),
        ("%recompiles -o result jax.jit(lambda x: x + 1)(x)\nresult", {"row": 0}, {"row": 1}),
    ],
)
def test_what_python_may_select(jax_nb, cell, right, wrong):
    widget = jax_nb(cell).widget()
    widget.selection = right
    with pytest.raises(TraitError, match="The selection"):
        widget.selection = wrong
    assert widget.selection == right
    widget.close()


def test_later_results_close_neither_your_widget_nor_the_dashboard(outputs):
    own = kernelext.sparse(np.eye(2)).widget()
    kernelext.show(ipywidgets.HBox([own]))
    kernelext.dashboard()._ipython_display_()
    board = ipywidgets.widgets.widget._instances[outputs[-1][WIDGET]["model_id"]]
    for _ in range(live.MOST_LIVE + 1):
        live.keep(SimpleNamespace(close=lambda: None))
    assert board.comm is not None
    live.close_all()
    assert board.comm is None and own.comm is not None
    own.close()


def test_show_puts_each_views_static_form_before_the_box(outputs):
    box = ipywidgets.Tab([ipywidgets.HBox([make_trace().widget(), CHECK.widget()])])
    kernelext.show(box)
    static, widget = outputs
    assert "bump" in static["text/html"] and "The same as eager" in static["text/html"]
    assert widget[WIDGET]["model_id"] == box.model_id
    with pytest.raises(UsageError, match=r"Expected a result's .widget\(\)"):
        kernelext.show(CHECK)
