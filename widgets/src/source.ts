// The traced cell, then its helpers and the model's own source, with each finding at its line.

import { boundaryDetails, reasons, totalBytes } from "./boundaries";
import { button, code, el, prose, scrollWithin } from "./dom";
import { bytes } from "./format";
import type { Links, Origins } from "./links";
import type { Boundary, Finding, Target, Trace } from "./messages";
import { takeaway } from "./takeaway";

interface Row {
  element: HTMLElement;
  origins: number[];
  label: string;
  marks: HTMLElement;
}

export class SourcePane {
  readonly content = el("div", "kx-source-lines");
  private readonly scroller = el("div", "kx-source-scroller", this.content);
  readonly el = el("div", "kx-source", this.scroller);
  private readonly rows = new Map<string, Row>();

  constructor(
    private readonly trace: Trace,
    private readonly links: Links,
  ) {
    trace.sources.forEach((source, index) => {
      const whose = source.package && el("span", "kx-tag", source.package);
      if (source.label) this.content.append(el("div", "kx-source-label", source.label, " ", whose));
      const isOwn = !source.package; // a package's lines are picked out, so gaps are the rule
      source.lines.forEach(([number, text], i) => {
        const isApart = isOwn ? source.lines[i - 1]?.[0] !== number - 1 : /^\S/.test(text);
        if (i && isApart) this.content.append(el("div", "kx-gap"));
        const line = code(text, source.spans[i]);
        line.style.setProperty("--kx-indent", `${Math.min(text.search(/\S|$/), 12) + 2}ch`);
        const element = el("div", "kx-row", el("span", "kx-number", `${number}`), line);
        element.dataset.place = `${index}:${number}`;
        const colour = source.colours[i];
        if (colour) element.style.setProperty("--kx-line", colour);
        const label = index ? `${source.label}, line ${number}` : `Line ${number}`;
        const marks = element.appendChild(el("span", "kx-marks"));
        this.rows.set(element.dataset.place, { element, origins: [], label, marks });
        this.content.append(element);
      });
    });
    trace.origins.forEach((places, id) => {
      for (const place of places) this.rows.get(place.join(":"))?.origins.push(id);
    });
    this.annotate();
    this.scroller.tabIndex = 0;
    this.scroller.ariaLabel = "The source";
    this.scroller.onkeydown = (event) => this.press(event);
    const parts = trace.sources.map(({ label, lines }) =>
      [...(label ? [`# ${label}`] : []), ...lines.map(([, text]) => text)].join("\n"),
    );
    this.el.append(takeaway(() => `${parts.join("\n\n")}\n`, "source", "python"));
  }

  /** Gives each line its share of the time, and the bytes that it leaves between two kernels. */
  annotate(target?: Target): void {
    const written = new Map<string, Boundary[]>();
    for (const boundary of target?.outlook.boundaries ?? []) {
      const places = this.trace.origins[boundary.origins.at(-1) ?? -1] ?? [];
      const keys = [`0:${boundary.line}`, ...places.filter(([at]) => at).map((p) => p.join(":"))];
      for (const key of new Set(keys)) {
        if (!written.get(key)?.push(boundary)) written.set(key, [boundary]);
      }
    }
    const least = totalBytes(target?.outlook.boundaries ?? []) / 1000; // less gets no mark
    const working = [...this.rows].filter(([, { origins }]) => origins.length);
    for (const [place, { element, origins, label, marks }] of working) {
      const found = written.get(place);
      const title = `Written by one kernel for another, on ${target?.name}`;
      const details = found && (() => boundaryDetails(title, found));
      this.links.attach(element, { label, origins, details });
      element.tabIndex = -1;
      const size = totalBytes(found ?? []);
      const mark = found && size >= least ? el("span", "kx-written", `⇅ ${bytes(size)}`) : "";
      if (found && mark) mark.title = `${title}. Click to see why.\n${reasons(found)}`;
      // A cell's only line has all of the estimate, and needs no badge to say so.
      const heat = working.length > 1 || this.links.seconds ? this.links.heat(origins) : "";
      marks.replaceChildren(mark, heat);
    }
  }

  /** Shows each finding once. One that holds for only some of the targets names them. */
  showFindings(targets: Pick<Target, "name" | "findings">[]): void {
    const merged = new Map<string, Finding & { holders: Set<string> }>();
    for (const { name, findings } of targets) {
      for (const finding of findings) {
        const key = JSON.stringify(finding);
        const entry = merged.get(key) ?? { ...finding, holders: new Set<string>() };
        entry.holders.add(name);
        merged.set(key, entry);
      }
    }
    for (const old of this.content.querySelectorAll(".kx-finding")) old.remove();
    for (const { kind, line, message, place, holders } of [...merged.values()].reverse()) {
      const whose = targets.every(({ name }) => holders.has(name)) ? [] : [...holders];
      const tags = whose.map((name) => el("span", "kx-tag", name));
      const title = el("b", "", kind.replaceAll("_", " "));
      const note = el("div", "kx-finding", ...tags, title, " ", ...prose(message));
      const inner = place && this.rows.get(place.join(":"));
      if (inner)
        note.append(
          " ",
          button("Show that line", () => this.markRow(inner)),
        );
      note.dataset.kind = kind;
      const row = this.rows.get(`0:${line}`);
      if (row) row.element.after(note);
      else this.content.prepend(note);
    }
  }

  paint(): void {
    for (const { element, origins } of this.rows.values()) this.links.light(element, origins);
  }

  /** Scrolls to the line that wrote the first pinned operation, not the one that called it. */
  reveal(): void {
    const places = this.links.pinned?.origins.map((id) => this.trace.origins[id].at(-1));
    const row = this.rows.get(places?.find(Boolean)?.join(":") ?? "");
    if (row) scrollWithin(this.scroller, row.element);
  }

  mark(origins: Origins): void {
    this.markRow(this.rows.get(this.trace.origins[origins[0]]?.at(-1)?.join(":") ?? ""));
  }

  /** Fades the lines that did nothing for the chosen module, and scrolls to its own. */
  rescope(): void {
    const { scope } = this.links;
    for (const { element, origins } of this.rows.values()) {
      element.classList.toggle("kx-outside", origins.length > 0 && !this.links.inScope(origins));
    }
    if (!scope?.origins.length) return;
    const depth = (id: number) => this.links.modules(id).length;
    this.mark([scope.origins.reduce((best, id) => (depth(id) < depth(best) ? id : best))]);
  }

  private markRow(row?: Row): void {
    this.content.querySelector(".kx-main")?.classList.remove("kx-main");
    row?.element.classList.add("kx-main");
    if (row) scrollWithin(this.scroller, row.element);
  }

  /** The arrow keys go from one linked line to the next, which lights as if hovered. */
  private press(event: KeyboardEvent): void {
    const linked = [...this.rows.values()].filter(({ origins }) => origins.length);
    const at = linked.findIndex(({ element }) => element === document.activeElement);
    const by = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const next = by && linked[Math.max(0, at + by)];
    if (next) {
      next.element.focus({ preventScroll: true });
      next.element.onblur = () => this.links.hover(null);
      this.links.hover({ label: "", origins: next.origins });
      scrollWithin(this.scroller, next.element);
    } else if (event.key === "Enter") linked[at]?.element.click();
    else if (!by) return;
    event.preventDefault();
  }
}
