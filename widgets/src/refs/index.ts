// The anywidget entry point for a timeline of Refs.

import type { RenderProps } from "@anywidget/types";
import { twinHider } from "../dom";
import { Requests } from "../requests";
import { unpack } from "../wire";
import { TimelineView } from "./view";
import type { Timeline } from "./wire";

async function render({ model, el: output }: RenderProps): Promise<() => void> {
  const view = new TimelineView(await unpack<Timeline>(model.get("payload")), new Requests(model));
  output.append(view.el, twinHider(model.get("twin")));
  return () => view.dispose();
}

export default { render };
