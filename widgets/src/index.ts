// The anywidget entry point.

import type { RenderProps } from "@anywidget/types";
import { staticHider } from "./dom";
import { Explorer } from "./explorer";
import type { Trace } from "./messages";
import { Requests } from "./requests";
import { synced } from "./synced";
import { unpack } from "./unpack";
import { widget } from "./widget";

async function render({ model, el: output }: RenderProps): Promise<() => void> {
  const first = model.get("payload");
  const explorer = new Explorer(await unpack<Trace>(first), new Requests(model));
  output.append(explorer.el, staticHider(model.get("mark")));
  explorer.onSelect = synced(model, (selection) => explorer.select(selection));
  // A cell that is still lowering its targets sends each one as it arrives.
  let sent = first;
  const follow = async () => {
    if (sent === model.get("payload")) return;
    sent = model.get("payload");
    explorer.arrive((await unpack<Trace>(sent)).columns);
  };
  model.on("change:payload", follow);
  follow(); // one may have come while the first was being unpacked
  return () => explorer.dispose();
}

export default widget(render);
