// The anywidget entry point.

import type { RenderProps } from "@anywidget/types";
import { el } from "./dom";
import { Explorer } from "./explorer";
import { Requests } from "./requests";
import { type Trace, unpack } from "./wire";

async function render({ model, el: output }: RenderProps): Promise<() => void> {
  const explorer = new Explorer(await unpack<Trace>(model.get("payload")), new Requests(model));
  // In JupyterLab the twin's own CSS hides it, by position. This is for other front ends.
  const twin = `[data-kx-twin="${CSS.escape(model.get("twin"))}"]:not(.jp-OutputArea *)`;
  output.append(explorer.el, el("style", "", `${twin} { display: none; }`));
  return () => explorer.dispose();
}

export default { render };
