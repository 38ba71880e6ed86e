// What is hovered and pinned. Both are sets of origins, which is how every pane lights the others.

import { el } from "./dom";
import { duration, percent, rough } from "./format";
import type { Estimate, Module, Place, Trace } from "./messages";

export type Origins = readonly number[];

export interface Selection {
  label: string;
  origins: Origins;
  /** What Python is told about it, besides its label, lines and origins. */
  facts?: Record<string, string | number>;
  /** Shown under the source while this is pinned. */
  details?: () => HTMLElement;
  /** A node's operator, and the stage that it is in: with these its page can be opened. */
  operator?: { op: string; stage: string };
  /** Whether it is a line of a backward pass, whose origins may be the forward pass's too. */
  backward?: boolean;
}

interface Active extends Selection {
  set: { has(origin: number): boolean };
}

export class Links {
  hovered: Active | null = null;
  pinned: Active | null = null;
  /** The module that was chosen. The graphs and the kernels show only its operations. */
  scope: Active | null = null;
  onHover = () => {};
  onScope = () => {};
  onPin = (_clicked: Element | null) => {};
  /** The total time of a measured run, or 0 if there was none. */
  readonly seconds: number;
  /** The first column's estimate. Badges show it where no time was measured. */
  estimate: Estimate | null = null;
  private readonly colourOf: (string | undefined)[];
  /** How many sources have a line that wrote an operation. If only one, it isn't named. */
  private readonly writers: number;

  constructor(readonly trace: Trace) {
    const colours = trace.sources.map((s) => new Map(s.lines.map(([n], i) => [n, s.colours[i]])));
    const times = trace.columns?.[0]?.times;
    this.seconds = times ? times.kernels.reduce((a, b) => a + b, times.unattributed) : 0;
    this.writers = trace.sources.filter((source) => source.colours.some(Boolean)).length;
    this.colourOf = trace.origins.map((places) => {
      const innermost = places.at(-1);
      return (innermost && colours[innermost[0]]?.get(innermost[1])) ?? undefined;
    });
  }

  /** Hovering over the element lights the selection, and a click pins or releases it. */
  attach(element: HTMLElement, selection: Selection): void {
    this.attachHover(element, selection);
    element.onclick = () => {
      const dragged = document.getSelection();
      if (dragged?.type === "Range" && element.contains(dragged.focusNode)) return;
      this.toggle(selection, element);
    };
  }

  toggle(selection: Selection, clicked: Element): void {
    this.pin(this.pinned?.label === selection.label ? null : selection, clicked);
  }

  attachHover(element: HTMLElement, selection: Selection): void {
    element.classList.add("kx-linked");
    element.onmouseenter = () => this.hover(selection);
    element.onmouseleave = () => this.hover(null);
  }

  hover(selection: Selection | null): void {
    this.hovered = selection && this.activate(selection);
    this.onHover();
  }

  pin(selection: Selection | null, clicked: Element | null = null): void {
    this.pinned = selection && this.activate(selection);
    this.onPin(clicked);
  }

  /** Narrows the panes to these modules and all that is inside them. */
  narrow(label: string, paths: string[]): void {
    const { chains, chain_of } = this.trace;
    const wanted = new Set(paths);
    const inside = chains.map((chain) =>
      paths.length ? chain.some(([path]) => wanted.has(path)) : !chain.length,
    );
    const origins = chain_of.flatMap((chain, id) => (inside[chain] ? id : []));
    this.scope = this.activate({ label, origins });
    this.onScope();
  }

  widen(): void {
    if (!this.scope) return;
    this.scope = null;
    this.onScope();
  }

  inScope(origins: Origins): boolean {
    return !this.scope || overlaps(this.scope, origins);
  }

  /** The modules around an operation, outermost first, each as its path and its class. */
  modules(origin: number): Module[] {
    return this.trace.chains[this.trace.chain_of[origin]];
  }

  matches(origins: Origins): boolean {
    return overlaps(this.pinned, origins);
  }

  light(element: Element, origins: Origins): void {
    element.classList.toggle("kx-hovered", overlaps(this.hovered, origins));
    element.classList.toggle("kx-pinned", overlaps(this.pinned, origins));
  }

  /** Gives an element the colour of most of its origins, and a stripe with a band for each line. */
  colour(element: HTMLElement, origins: Origins): void {
    const colours = this.colours(origins).slice(0, 5);
    if (!colours.length) return;
    const share = 100 / colours.length;
    const bands = colours.map((colour, i) => `${colour} ${i * share}% ${(i + 1) * share}%`);
    element.style.setProperty("--kx-line", colours[0]);
    element.style.setProperty("--kx-stripe", `linear-gradient(${bands.join()})`);
  }

  /** A badge with these operations' share of a run, unless that rounds to nothing. */
  heat(origins: Origins): HTMLElement | "" {
    const estimate = this.seconds ? null : this.estimate;
    const [heat, whole] = [estimate?.heat ?? this.trace.heat, estimate?.seconds ?? this.seconds];
    const seconds = heat ? origins.reduce((sum, id) => sum + (heat[id] ?? 0), 0) : 0;
    if (seconds <= whole / 200) return "";
    const badge = el("span", "kx-heat", `${estimate ? "~" : ""}${percent(seconds / whole)}`);
    badge.classList.toggle("kx-estimated", estimate !== null);
    badge.style.setProperty("--kx-heat", `${seconds / whole}`);
    badge.title = estimate ? `${rough(seconds)}, estimated` : duration(seconds);
    return badge;
  }

  colours(origins: Origins): string[] {
    const counts = new Map<string, number>();
    for (const id of origins) {
      const colour = this.colourOf[id];
      if (colour) counts.set(colour, (counts.get(colour) ?? 0) + 1);
    }
    return [...counts].sort((a, b) => b[1] - a[1]).map(([colour]) => colour);
  }

  /** For each source, the lines that these origins came from. */
  lines(origins: Origins, innermostOnly = false): number[][] {
    const lines = this.trace.sources.map(() => new Set<number>());
    for (const id of origins) {
      const places: Place[] = this.trace.origins[id];
      for (const [source, line] of places.slice(innermostOnly ? -1 : 0)) lines[source].add(line);
    }
    return lines.map((numbers) => [...numbers].sort((a, b) => a - b));
  }

  /** Those lines in words: "1, 2; In [3]: 7". */
  where(origins: Origins, innermostOnly = false): string {
    const named = !innermostOnly || this.writers > 1;
    const lines = this.lines(origins, innermostOnly);
    return this.trace.sources
      .map(({ label }, i) => {
        const numbers = lines[i].join(", ");
        return named && label && numbers ? `${label}: ${numbers}` : numbers;
      })
      .filter(Boolean)
      .join("; ");
  }

  /** Marks origins in an array. A line can have 100,000, and a Set of them is slow to fill. */
  private activate(selection: Selection): Active {
    const marks = new Uint8Array(this.trace.origins.length);
    for (const id of selection.origins) marks[id] = 1;
    return { ...selection, set: { has: (id) => marks[id] === 1 } };
  }
}

function overlaps(selection: Active | null, origins: Origins): boolean {
  return selection !== null && origins.some((id) => selection.set.has(id));
}
