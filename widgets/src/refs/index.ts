// The anywidget entry point for a timeline of Refs.

import type { RenderProps } from "@anywidget/types";
import { staticHider } from "../dom";
import { Requests } from "../requests";
import { synced } from "../synced";
import { unpack } from "../unpack";
import { widget } from "../widget";
import type { Timeline } from "./messages";
import { type Current, TimelineView } from "./view";

async function render({ model, el: output }: RenderProps): Promise<() => void> {
  const view = new TimelineView(await unpack<Timeline>(model.get("payload")), new Requests(model));
  output.append(view.el, staticHider(model.get("mark")));
  view.onGo = synced<Current>(model, ({ event }) => view.go(event ?? 0));
  return () => view.dispose();
}

export default widget(render);
