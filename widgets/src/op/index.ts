// The anywidget entry point for an operator's page, or the index.

import type { RenderProps } from "@anywidget/types";
import { frame, staticHider } from "../dom";
import { unpack } from "../messages";
import { Requests } from "../requests";
import { synced } from "../synced";
import type { Entry, Page } from "./messages";
import { type Chosen, OpPanel } from "./panel";
import { Search } from "./search";

async function render({ model, el: output }: RenderProps): Promise<() => void> {
  const { page, entries } = await unpack<{ page?: Page; entries?: Entry[] }>(model.get("payload"));
  const panel = new OpPanel(new Requests(model), !page);
  const open = (name: string) => {
    whole.append(panel.el);
    panel.open(["op", name]);
  };
  const whole = frame(entries ? new Search(entries, open).el : panel.el);
  if (page) panel.show(page);
  panel.onChoose = synced<Chosen>(model, (chosen) => {
    if (chosen.op && !whole.contains(panel.el)) whole.append(panel.el);
    panel.follow(chosen);
  });
  output.append(whole, staticHider(model.get("mark")));
  return () => panel.dispose();
}

export default { render };
