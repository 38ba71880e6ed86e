// Where a kernel comes from: its module, and the line of the model's source that made most of it.

import { button, el } from "./dom";
import type { Kernel } from "./messages";
import type { Context } from "./pane";

/** Returns a button for each: one narrows the panes to the module, and one shows the line. */
export function place({ main, module }: Kernel, { links, showSource }: Context): HTMLElement {
  const modules = main.flatMap((origin) => links.modules(origin).slice(-1));
  const narrow = () =>
    links.narrow(
      module,
      modules.map(([path]) => path),
    );
  const [source, number] = links.trace.origins[main[0]]?.at(-1) ?? [];
  const line = source ? `${links.trace.sources[source].label}, line ${number}` : `line ${number}`;
  const path = button("", narrow, `Show only ${module}`);
  path.append(el("bdi", "", module));
  return el(
    "span",
    "kx-place",
    module && path,
    modules[0]?.[1] && el("span", "", modules[0][1]),
    number !== undefined && button(line, () => showSource?.(main), `Show ${line} in the source`),
  );
}
