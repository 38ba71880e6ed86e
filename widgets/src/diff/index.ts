// The anywidget entry point for two traces compared.

import type { RenderProps } from "@anywidget/types";
import { staticHider } from "../dom";
import { Requests } from "../requests";
import { synced } from "../synced";
import { unpack } from "../unpack";
import { widget } from "../widget";
import type { Comparison } from "./messages";
import { DiffView, type Selection } from "./view";

async function render({ model, el: output }: RenderProps): Promise<undefined> {
  const comparison = await unpack<Comparison>(model.get("payload"));
  const view = new DiffView(comparison, new Requests(model), (selection) => {
    tell(selection);
    view.mark(selection);
  });
  output.append(view.el, staticHider(model.get("mark")));
  const tell = synced<Selection>(model, (selection) => view.mark(selection));
}

export default widget(render);
