// The anywidget entry point.

import type { RenderProps } from "@anywidget/types";
import { staticHider } from "./dom";
import { Explorer } from "./explorer";
import type { Trace } from "./messages";
import { Requests } from "./requests";
import { synced } from "./synced";
import { unpack } from "./unpack";

async function render({ model, el: output }: RenderProps): Promise<() => void> {
  const explorer = new Explorer(await unpack<Trace>(model.get("payload")), new Requests(model));
  output.append(explorer.el, staticHider(model.get("mark")));
  explorer.onSelect = synced(model, (selection) => explorer.select(selection));
  return () => explorer.dispose();
}

export default { render };
