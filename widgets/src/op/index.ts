// The anywidget entry point for an operator's page, or the index.

import type { RenderProps } from "@anywidget/types";
import { frame, staticHider } from "../dom";
import { Requests } from "../requests";
import { synced } from "../synced";
import { unpack } from "../unpack";
import { widget } from "../widget";
import type { Opening } from "./messages";
import { type Chosen, OpPanel } from "./panel";
import { Search } from "./search";

async function render({ model, el: output }: RenderProps): Promise<() => void> {
  const opening = await unpack<Opening>(model.get("payload"));
  const isIndex = Array.isArray(opening);
  const panel = new OpPanel(new Requests(model), isIndex);
  const open = (name: string) => {
    whole.append(panel.el);
    panel.open(["op", name]);
  };
  const whole = frame(isIndex ? new Search(opening, open).el : panel.el);
  if (!isIndex) panel.show(opening);
  panel.onChoose = synced<Chosen>(model, (chosen) => {
    if (chosen.op && !whole.contains(panel.el)) whole.append(panel.el);
    panel.follow(chosen);
  });
  output.append(whole, staticHider(model.get("mark")));
  return () => panel.dispose();
}

export default widget(render);
