// The costs tab: FLOPs and bytes by line, and the memory that is alive at each operation.

import { el } from "./dom";
import { bytes, count, metric, operation, value } from "./format";
import type { Origins } from "./links";
import type { Costs } from "./messages";
import type { Context, Pane } from "./pane";

export function costsPane({ links }: Context, costs: Costs): Pane {
  const linked = new Map<HTMLElement, Origins>();
  const link = (element: HTMLElement, label: string, origins: Origins) => {
    links.colour(element, origins);
    if (origins.length) links.attach(element, { label, origins });
    linked.set(element, origins);
    return element;
  };
  const sized = (element: HTMLElement, share: number) => {
    element.style.setProperty("--kx-share", `${100 * share || 0}%`);
    return element;
  };
  const bar = (text: string, share: number) => sized(el("span", "kx-bar", text), share);
  const row = (...cells: (HTMLElement | string)[]) =>
    el("div", "kx-cost", ...cells.map((c) => (typeof c === "string" ? el("span", "", c) : c)));
  const heading = (title: string, rest: string) => el("p", "", el("b", "", title), rest);

  const lines = costs.lines.map(([line, flops, nbytes, origins]) => {
    const label = line ? `Line ${line}` : "No line";
    const work = bar(metric(flops, "FLOP"), flops / costs.flops);
    const ratio = nbytes ? `${Number((flops / nbytes).toPrecision(2))} FLOP/B` : "";
    return link(row(label, work, bar(bytes(nbytes), nbytes / costs.nbytes), ratio), label, origins);
  });
  const columns = costs.curve.map(([nbytes, origins]) => {
    const title = `${bytes(nbytes)} at line ${links.where(origins)}`;
    return link(Object.assign(sized(el("div"), nbytes / costs.peak), { title }), title, origins);
  });
  const alive = costs.alive.map(([name, type, nbytes, origins]) => {
    const where = origins.length ? `Line ${links.where(origins)}` : "";
    const size = bar(bytes(nbytes), (nbytes ?? 0) / costs.peak);
    return link(row(where, operation(name), size, value(type)), name, origins);
  });
  const left = costs.uncounted.length ? ` Not counted: ${costs.uncounted.join(", ")}.` : "";
  const at = costs.line ? ` at line ${costs.line}` : "";
  const more = costs.arrays - alive.length;
  const content = el(
    "div",
    "",
    heading(
      metric(costs.flops, "FLOP"),
      `, and ${bytes(costs.nbytes)} moved before fusion.${left}`,
    ),
    ...lines,
    heading(
      `${bytes(costs.peak)} alive`,
      `${at}, before fusion. ${bytes(costs.inputs)} are inputs.`,
    ),
    el("div", "kx-curve", ...columns),
    ...alive,
    more > 0 && el("p", "kx-dim", `and ${count(more, "smaller array")}`),
  );
  return {
    el: el("div", "kx-costs", content),
    height: () => content.offsetHeight + 8,
    paint: () => {
      for (const [element, origins] of linked) links.light(element, origins);
    },
  };
}
