// The estimate tab: where the time goes, what the memory holds, and what both rest on.

import { el, prose } from "./dom";
import { percent, rough } from "./format";
import type { Origins } from "./links";
import type { Estimate } from "./messages";
import type { Context, Pane } from "./pane";

export function estimatePane({ links }: Context, estimate: Estimate): Pane {
  const linked = new Map<HTMLElement, Origins>();
  const row = (size: string, share: number, what: (Node | string)[], origins: Origins = []) => {
    const bar = el("span", "kx-bar", size);
    bar.style.setProperty("--kx-share", `${100 * share || 0}%`);
    const name = el("span", "", ...what);
    name.title = name.textContent ?? "";
    const part = share < 0.005 ? "<1%" : percent(share || 0);
    const element = el("div", "kx-share", bar, el("span", "kx-dim", part), name);
    links.colour(element, origins);
    if (origins.length) links.attach(element, { label: name.title, origins });
    linked.set(element, origins);
    return element;
  };
  const heading = (title: string, rest = "") => el("p", "", el("b", "", title), rest);
  const total = estimate.seconds ?? 0;
  const timed = (seconds: number, what: (Node | string)[], origins?: Origins) =>
    row(rough(seconds), seconds / total, what, origins);

  const texts = new Map(links.trace.sources[0].lines);
  const byLine = new Map<number, number[]>();
  links.trace.origins.forEach((places, id) => {
    const line = places.filter(([source]) => !source).at(-1)?.[1] ?? 0;
    if (!byLine.get(line)?.push(id)) byLine.set(line, [id]);
  });
  const lines = [...estimate.lines]
    .sort((a, b) => b[1] - a[1])
    .slice(0, 8)
    .map(([line, seconds]) => {
      const text = el("code", "", texts.get(line ?? 0)?.trim());
      return timed(seconds, line ? [`Line ${line} `, text] : ["No line"], byLine.get(line ?? -1));
    });
  const bounds = estimate.bounds
    .filter(([, seconds]) => seconds >= total / 200)
    .map(([bound, seconds]) => `${percent(seconds / total)} by ${bound}`);
  const time = [
    heading("Time", `: ${estimate.time.split(", bound")[0]}. Bound ${bounds.join(", ")}.`),
    ...lines,
    estimate.has_backward &&
      el("div", "kx-dim", "Backward work counts at the line and module of its forward work."),
  ];

  const swatch = (kind: string, tag: "span" | "i") => {
    const element = el(tag, "kx-kind");
    element.dataset.kind = kind;
    return element;
  };
  const parts = estimate.kinds.map(([kind, nbytes, size]) => {
    const part = Object.assign(swatch(kind, "span"), { title: `${kind}: ${size}` });
    part.style.flexGrow = `${nbytes / estimate.peak}`;
    return part;
  });
  const legend = estimate.kinds.map(([kind, , size]) =>
    el("span", "", swatch(kind, "i"), `${kind} `, el("b", "", size)),
  );
  const largest = estimate.largest.map(([what, kind, nbytes, size, origins]) =>
    row(size, nbytes / estimate.peak, [swatch(kind, "i"), ...prose(what)], origins),
  );
  const at = estimate.peak_line ? `. The peak is at line ${estimate.peak_line}` : "";
  const memory = [
    heading("Memory", `: ${estimate.memory}${at}.`),
    el("div", "kx-kinds", ...parts),
    el("div", "kx-kinds-legend", ...legend),
    ...largest,
  ];
  const sections = estimate.verdict ? [memory, total ? time : []] : [total ? time : [], memory];
  const content = el(
    "div",
    "",
    ...sections.flat(),
    el("p", "kx-dim", el("b", "", "These are estimates. "), ...prose(estimate.basis)),
  );
  return {
    el: el("div", "kx-costs kx-outlook", content),
    height: () => content.offsetHeight + 8,
    paint: () => {
      for (const [element, origins] of linked) links.light(element, origins);
    },
  };
}
