// Where a kernel comes from: its module, and the line of the model's source that made most of it.

import { button, el } from "./dom";
import type { Links } from "./links";
import type { Kernel } from "./messages";
import type { Context } from "./pane";

/** Returns words such as "modeling_gpt2.py:312", or "line 3" for the cell's own. */
export function lineOf({ main }: Kernel, { trace }: Links): string {
  const [source, line] = trace.origins[main[0]]?.at(-1) ?? [];
  if (source === undefined) return "";
  return source ? `${trace.sources[source].label}:${line}` : `line ${line}`;
}

/** Returns a button for each: one narrows the panes to the module, and one pins the line. */
export function place(kernel: Kernel, { links }: Context): HTMLElement {
  const modules = kernel.main.flatMap((origin) => links.modules(origin).slice(-1));
  const paths = modules.map(([path]) => path);
  const line = lineOf(kernel, links);
  const narrow = () => links.narrow(kernel.module, paths);
  const pin = () => links.pin({ label: line, origins: kernel.main });
  return el(
    "span",
    "kx-place",
    kernel.module && button(kernel.module, narrow, `Show only ${kernel.module}`),
    modules[0]?.[1] && el("span", "kx-dim", modules[0][1]),
    line && button(line, pin, `Pin ${line} in the source`),
  );
}
