// Generated code, linked line by line. Only the lines in view exist in the page.

import { button, code, el } from "./dom";
import { count } from "./format";
import type { Listing } from "./messages";
import type { Context, Pane, Spot } from "./pane";
import { takeaway } from "./takeaway";

const ROW = 18; // pixels; the same as --kx-row
const MARKER = 12; // the height of a fold
const PADDING = 6; // above the first row
const SPARE = 8; // rows drawn beyond each edge
// Inductor nests C++ six braces deep and assembly starts at a tab stop, so indentation is halved.
const DEEP = new Set(["cpp", "ptx", "amdgcn"]);
const XLA_CODE = new Set(["llvm", "ptx", "asm"]);
const BY_KERNEL = "XLA keeps no source lines here, so each line links to its whole kernel.";

/** A line, or the marker of a fold that hides `hidden` lines from that one on. */
interface Slot {
  line: number;
  hidden: number;
  top: number;
}

export class TextPane implements Pane {
  private readonly sheet = el("div", "kx-sheet");
  private readonly scroller = el("div", "kx-scroller", this.sheet);
  private readonly ruler = el("canvas", "kx-ruler");
  readonly el = el("div", "kx-text", this.scroller, this.ruler);
  private readonly lines: string[];
  private readonly linked: number[];
  private readonly rows = new Map<Slot, HTMLElement>();
  private readonly observer = new ResizeObserver(() => this.resized());
  private readonly isLinkedByKernel: boolean;
  private slots: Slot[] = [];
  private bottom = 0;
  /** The closed folds' lengths, by their first line. */
  private folds = new Map<number, number>();
  private hiding = false;
  private matched: { pinned: unknown; lines: number[] } = { pinned: null, lines: [] };
  private cursor = 0;
  private placed = false;
  /** The line that the keyboard or a search is on. */
  private at = 0;

  /** `owner` tells this listing's lines from those of others with the same name. */
  constructor(
    private readonly context: Context,
    private readonly listing: Listing & { backward?: boolean },
    private readonly owner: string,
    /** The badges of some of its lines, which are never folded away. */
    private badges = new Map<number, () => HTMLElement[]>(),
  ) {
    this.lines = listing.text.trimEnd().split("\n");
    this.linked = Object.keys(listing.links).map(Number);
    const columns = this.lines.reduce((most, line) => Math.max(most, line.length), 0);
    const digits = Math.max(2, `${this.lines.length}`.length);
    const width = Math.min(columns, 2030) + digits + 5;
    this.sheet.style.width = `calc(${width}ch + var(--kx-badges) * var(--kx-badge))`;
    this.sheet.style.setProperty("--kx-digits", `${digits}ch`);
    this.scroller.tabIndex = 0;
    this.scroller.ariaLabel = owner;
    this.scroller.onkeydown = (event) => this.press(event);
    this.el.append(takeaway(() => listing.text, owner, listing.language));
    this.isLinkedByKernel = context.links.trace.framework === "jax" && XLA_CODE.has(listing.name);
    if (this.isLinkedByKernel) this.el.append(el("div", "kx-text-note", BY_KERNEL));
    this.scroller.onscroll = () => this.draw();
    this.observer.observe(this.scroller);
    this.refold();
  }

  setBadges(badges: Map<number, () => HTMLElement[]>): void {
    this.badges = badges;
    this.refold();
  }

  height(): number {
    return this.bottom + 28;
  }

  paint(): void {
    if (this.hiding !== this.context.hideBoilerplate) this.refold();
    for (const [{ line }, row] of this.rows) this.context.links.light(row, this.origins(line));
    this.matches();
  }

  reveal(step?: 1 | -1): void {
    const matches = this.matches();
    if (!matches.length) return;
    this.cursor = step ? (this.cursor + step + matches.length) % matches.length : 0;
    this.scrollTo(matches[this.cursor]);
    for (const [{ line }, row] of this.rows) {
      row.classList.toggle("kx-cursor", Boolean(step) && line === matches[this.cursor]);
    }
  }

  goTo({ line }: Spot): void {
    if (!line) return;
    const { line: first, hidden } = this.slots[this.find("line", line)];
    if (hidden) this.unfold(first);
    this.moveTo(line);
    const origins = this.origins(line);
    this.context.links.pin(origins.length ? this.selection(line) : null, this.el);
  }

  status(): string {
    const all = count(this.lines.length, "line");
    return this.context.links.pinned ? `${this.matches().length} of ${all}` : all;
  }

  dispose(): void {
    this.observer.disconnect();
  }

  private origins(line: number): number[] {
    return this.listing.links[line] ?? [];
  }

  private selection(line: number) {
    const { name, backward = name === "aten_backward" || undefined } = this.listing;
    const label = `${this.owner}, line ${line}${this.isLinkedByKernel ? " (its whole kernel)" : ""}`;
    return { label, origins: this.origins(line), backward };
  }

  private press(event: KeyboardEvent): void {
    const by = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const now = this.slots[this.find("line", this.at)];
    const { scrollTop, clientHeight } = this.scroller;
    if (by) {
      const seen = this.at && now.top >= scrollTop - ROW && now.top < scrollTop + clientHeight;
      const next = seen ? this.find("line", this.at) + by : this.find("top", scrollTop);
      this.moveTo((this.slots[next] ?? now).line);
    } else if (event.key === "Enter" && event.target === this.scroller) this.rows.get(now)?.click();
    else return;
    event.preventDefault();
  }

  private moveTo(line: number): void {
    this.at = line;
    this.scrollTo(line);
  }

  /** Folds or opens boilerplate as its switch says. The first linked line in view stays put. */
  private refold(): void {
    this.hiding = this.context.hideBoilerplate;
    const folds = this.hiding ? this.listing.folds : [];
    const marked = [...this.badges.keys()].sort((a, b) => a - b);
    this.folds = new Map();
    for (let [first, last] of folds) {
      for (const end of [...marked.filter((line) => first <= line && line <= last), last + 1]) {
        if (end - first > 1) this.folds.set(first, end - first);
        first = end + 1;
      }
    }
    const most = Math.max(0, ...[...this.badges.values()].map((make) => make().length));
    this.sheet.style.setProperty("--kx-badges", `${most}`);
    const { scrollTop } = this.scroller;
    const anchor = this.slots.find(({ line, top }) => top >= scrollTop && this.listing.links[line]);
    this.arrange();
    if (anchor && scrollTop)
      this.scroller.scrollTop = scrollTop + this.top(anchor.line) - anchor.top;
    this.draw();
  }

  private unfold(line: number): void {
    this.folds.delete(line);
    if (this.sheet.contains(document.activeElement)) this.scroller.focus({ preventScroll: true });
    this.arrange();
    this.draw();
    this.context.refresh();
  }

  private arrange(): void {
    this.slots = [];
    this.bottom = 0;
    for (let line = 1; line <= this.lines.length; ) {
      const hidden = this.folds.get(line) ?? 0;
      this.slots.push({ line, hidden, top: this.bottom });
      this.bottom += hidden ? MARKER : ROW;
      line += hidden || 1;
    }
    this.sheet.style.height = `${this.bottom}px`;
    this.sheet.replaceChildren();
    this.rows.clear();
    this.drawRuler();
  }

  /** The index of the last slot whose line, or whose top, is at most `limit`. */
  private find(key: "line" | "top", limit: number): number {
    let [low, high] = [0, this.slots.length - 1];
    while (low < high) {
      const middle = (low + high + 1) >> 1;
      if (this.slots[middle][key] <= limit) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  private top(line: number): number {
    return this.slots[this.find("line", line)].top;
  }

  private matches(): number[] {
    const { links } = this.context;
    if (this.matched.pinned !== links.pinned) {
      const lines = this.linked.filter((line) => links.matches(this.origins(line)));
      this.matched = { pinned: links.pinned, lines };
      this.drawRuler();
    }
    return this.matched.lines;
  }

  private resized(): void {
    if (!this.scroller.clientHeight) return;
    // Open past the includes and declarations, at the first line that the user caused.
    const first = this.listing.language === "diff" ? 1 : this.linked[0];
    if (!this.placed) this.scrollTo(this.matches()[0] ?? first ?? 1);
    this.draw();
    this.drawRuler();
  }

  private scrollTo(line: number): void {
    const { scrollTop, clientHeight } = this.scroller;
    const top = this.top(line);
    if (top < scrollTop || top > scrollTop + clientHeight * 0.7) {
      this.scroller.scrollTop = top - ROW * Math.round(clientHeight / 5 / ROW) + PADDING;
    }
    this.placed = clientHeight > 0;
    this.draw();
  }

  private draw(): void {
    const { scrollTop, clientHeight } = this.scroller;
    const first = Math.max(0, this.find("top", scrollTop) - SPARE);
    const wanted = this.slots.slice(first, this.find("top", scrollTop + clientHeight) + SPARE);
    for (const [slot, row] of this.rows) {
      if (wanted.includes(slot)) continue;
      row.remove();
      this.rows.delete(slot);
    }
    // Rows stay in order in the page, so that dragging selects text as it reads.
    let next: HTMLElement | null = null;
    for (const slot of wanted.reverse()) {
      const row = this.rows.get(slot) ?? (slot.hidden ? this.marker(slot) : this.row(slot.line));
      if (!this.rows.has(slot)) this.sheet.insertBefore(row, next);
      row.classList.toggle("kx-at", slot.line === this.at);
      row.style.top = `${slot.top}px`;
      this.rows.set(slot, row);
      next = row;
    }
  }

  private marker({ line, hidden }: Slot): HTMLElement {
    const marker = button("", () => this.unfold(line), `Show lines ${line}–${line + hidden - 1}`);
    marker.className = "kx-fold";
    marker.append(el("span", "", `⋯ ${count(hidden, "line")}`));
    return marker;
  }

  private row(line: number): HTMLElement {
    const { links } = this.context;
    const origins = this.origins(line);
    const number = el("span", "kx-number", `${line}`);
    const text = code(this.lines[line - 1], this.listing.spans[line - 1]);
    if (DEEP.has(this.listing.language)) {
      text.style.marginLeft = `${-this.lines[line - 1].search(/[^ ]|$/) / 2}ch`;
    }
    // nvdisasm leaves a wide gap between an instruction's address and its predicate.
    const gap = this.listing.language === "sass" && text.childNodes[1];
    if (gap instanceof Text) gap.data = gap.data.replace(/^ {13}/, "");
    const badges = this.badges.get(line)?.() ?? [];
    const gutter = this.badges.size > 0 && el("span", "kx-badges", ...badges);
    const row = el("div", "kx-row", number, gutter, text);
    if (this.listing.language === "diff") row.dataset.mark = this.lines[line - 1][0];
    if (origins.length) {
      number.onmouseenter = () => {
        const subject = this.isLinkedByKernel ? "Its kernel is from" : "From";
        number.title = `${subject} source line ${links.where(origins) || "unknown"}`;
      };
      if (!this.isLinkedByKernel) links.colour(row, origins);
      links.attach(row, this.selection(line));
      links.light(row, origins);
    }
    return row;
  }

  /** Marks beside the scroll bar: where the pinned lines are, or else all linked ones. */
  private drawRuler(): void {
    const { links } = this.context;
    const height = this.scroller.clientHeight;
    const scale = height / this.bottom;
    Object.assign(this.ruler, { width: 6, height }); // which also clears it
    const canvas = this.ruler.getContext("2d");
    if (!canvas || scale >= 1) return;
    let drawn = -1;
    for (const line of links.pinned ? this.matched.lines : this.linked) {
      const y = Math.floor(this.top(line) * scale);
      if (y === drawn) continue;
      drawn = y;
      const [colour = "#888"] = this.isLinkedByKernel ? [] : links.colours(this.origins(line));
      canvas.fillStyle = colour;
      canvas.fillRect(0, y, 6, Math.max(2, Math.ceil(ROW * scale)));
    }
  }
}
