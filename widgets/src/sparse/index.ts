// The anywidget entry point for a sparse layout.

import type { RenderProps } from "@anywidget/types";
import { frame, staticHider } from "../dom";
import { Requests } from "../requests";
import { synced } from "../synced";
import { unpack } from "../unpack";
import { widget } from "../widget";
import type { Layout, Summary } from "./messages";
import { LayoutView, type Pinned } from "./view";

async function render({ model, el: output }: RenderProps): Promise<() => void> {
  const layout = await unpack<Layout>(model.get("payload"));
  const view = new LayoutView(layout, new Requests(model), []);
  const summarise = async () => {
    if (model.get("summary").byteLength)
      view.summarise(await unpack<Summary>(model.get("summary")));
  };
  model.on("change:summary", summarise);
  output.append(frame(view.el), staticHider(model.get("mark")));
  await summarise();
  view.onPin = synced<Pinned>(model, (pinned) => view.follow(pinned));
  return () => view.dispose();
}

export default widget(render);
