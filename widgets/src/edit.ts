// The Edit button's work: it puts a kernel's two cells into the notebook, or offers them to copy.

import { onDemand } from "./demand";
import { el } from "./dom";
import { type Context, notice, type Pane } from "./pane";
import type { Path } from "./requests";
import { takeaway } from "./takeaway";

const BY_HAND = "Cells can't be added from here. Copy these into two new cells, and run them.";

/** `within` is an element of the cell that the new ones go below. */
export function editPane(
  context: Context,
  path: Path,
  within: HTMLElement,
  onAdded: () => void,
): Pane {
  return onDemand<string[]>(context, null, path, (texts) => {
    const notebook = context.requests.notebook();
    // A view of an output in a tab of its own is in no cell.
    const index = Number(within.closest<HTMLElement>(".jp-Cell")?.dataset.windowedListIndex);
    if (!notebook?.cells[index]) {
      const cells = texts.map((text, at) =>
        el(
          "div",
          "kx-cell-text",
          el("pre", "", text),
          takeaway(() => text, `cell ${at + 1}`, "python"),
        ),
      );
      return { el: el("div", "kx-cells", el("p", "", BY_HAND), ...cells), height: () => 400 };
    }
    const metadata = { trusted: true }; // as for any new cell: it has no output to distrust
    const cells = texts.map((source) => ({ cell_type: "code", source, metadata }));
    notebook.insertCells(index + 1, cells);
    if (document.fullscreenElement) document.exitFullscreen();
    onAdded();
    // The notebook draws new cells a little later.
    setTimeout(() => within.closest(".jp-Cell")?.nextElementSibling?.scrollIntoView(), 300);
    return notice("Two cells were added below.");
  });
}
