// The anywidget entry point for two traces compared.

import type { RenderProps } from "@anywidget/types";
import { twinHider } from "../dom";
import { Requests } from "../requests";
import { unpack } from "../wire";
import { DiffView } from "./view";
import type { Comparison } from "./wire";

async function render({ model, el: output }: RenderProps): Promise<() => void> {
  const comparison = await unpack<Comparison>(model.get("payload"));
  const view = new DiffView(comparison, new Requests(model), (selection) => {
    model.set("selection", selection);
    model.save_changes();
  });
  const follow = () => view.mark(model.get("selection"));
  model.on("change:selection", follow);
  output.append(view.el, twinHider(model.get("twin")));
  follow();
  return () => model.off("change:selection", follow);
}

export default { render };
