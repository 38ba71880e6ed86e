// The anywidget entry point.

import type { RenderProps } from "@anywidget/types";
import { twinHider } from "./dom";
import { Explorer } from "./explorer";
import { Requests } from "./requests";
import { type Trace, unpack } from "./wire";

async function render({ model, el: output }: RenderProps): Promise<() => void> {
  const explorer = new Explorer(await unpack<Trace>(model.get("payload")), new Requests(model));
  output.append(explorer.el, twinHider(model.get("twin")));
  return () => explorer.dispose();
}

export default { render };
