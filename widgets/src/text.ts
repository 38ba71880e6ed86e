// Generated code, linked line by line. Only the lines in view exist in the page.

import { button, code, el } from "./dom";
import { count } from "./format";
import type { Context, Pane } from "./pane";
import type { Listing } from "./wire";

const ROW = 18; // pixels; the same as --kx-row
const PADDING = 6; // above the first row
const SPARE = 12; // rows drawn beyond each edge

export class TextPane implements Pane {
  private readonly sheet = el("div", "kx-sheet");
  private readonly scroller = el("div", "kx-scroller", this.sheet);
  private readonly ruler = el("canvas", "kx-ruler");
  readonly el = el("div", "kx-text", this.scroller, this.ruler);
  private readonly lines: string[];
  private readonly linked: number[];
  private readonly rows = new Map<number, HTMLElement>();
  private readonly observer = new ResizeObserver(() => this.resized());
  private readonly copy = button("Copy", () => this.copyText());
  private matched: { pinned: unknown; lines: number[] } = { pinned: null, lines: [] };
  private cursor = 0;
  private placed = false;

  /** `owner` tells this listing's lines from those of others with the same name. */
  constructor(
    private readonly context: Context,
    private readonly listing: Listing,
    private readonly owner = listing.name,
  ) {
    this.lines = listing.text.trimEnd().split("\n");
    this.linked = Object.keys(listing.links).map(Number);
    const columns = this.lines.reduce((most, line) => Math.max(most, line.length), 0);
    const digits = Math.max(2, `${this.lines.length}`.length);
    this.sheet.style.height = `${this.lines.length * ROW}px`;
    this.sheet.style.width = `${Math.min(columns, 2030) + digits + 5}ch`;
    this.sheet.style.setProperty("--kx-digits", `${digits}ch`);
    this.scroller.tabIndex = 0;
    this.scroller.onscroll = () => this.draw();
    this.observer.observe(this.scroller);
  }

  height(): number {
    return this.lines.length * ROW + 28;
  }

  paint(): void {
    for (const [line, row] of this.rows) this.context.links.light(row, this.origins(line));
    this.matches();
  }

  reveal(step?: 1 | -1): void {
    const matches = this.matches();
    if (!matches.length) return;
    this.cursor = step ? (this.cursor + step + matches.length) % matches.length : 0;
    this.scrollTo(matches[this.cursor]);
    for (const [line, row] of this.rows) {
      row.classList.toggle("kx-cursor", Boolean(step) && line === matches[this.cursor]);
    }
  }

  status(): string {
    const all = count(this.lines.length, "line");
    return this.context.links.pinned ? `${this.matches().length} of ${all}` : all;
  }

  tools(): HTMLElement[] {
    return navigator.clipboard ? [this.copy] : []; // a page served over plain HTTP has none
  }

  dispose(): void {
    this.observer.disconnect();
  }

  private origins(line: number): number[] {
    return this.listing.links[line] ?? [];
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
    if (!this.placed) this.scrollTo(this.matches()[0] ?? this.linked[0] ?? 1);
    this.draw();
    this.drawRuler();
  }

  private scrollTo(line: number): void {
    const { scrollTop, clientHeight } = this.scroller;
    const top = (line - 1) * ROW;
    if (top < scrollTop || top > scrollTop + clientHeight * 0.6) {
      this.scroller.scrollTop = top - ROW * Math.round(clientHeight / 5 / ROW) + PADDING;
    }
    this.placed = clientHeight > 0;
    this.draw();
  }

  private draw(): void {
    const { scrollTop, clientHeight } = this.scroller;
    const first = Math.max(1, Math.floor(scrollTop / ROW) - SPARE);
    const last = Math.min(this.lines.length, Math.ceil((scrollTop + clientHeight) / ROW) + SPARE);
    for (const [line, row] of this.rows) {
      if (line >= first && line <= last) continue;
      row.remove();
      this.rows.delete(line);
    }
    // Rows stay in order in the page, so that dragging selects text as it reads.
    for (let line = last; line >= first; line--) {
      if (this.rows.has(line)) continue;
      const row = this.row(line);
      this.sheet.insertBefore(row, this.rows.get(line + 1) ?? null);
      this.rows.set(line, row);
    }
  }

  private row(line: number): HTMLElement {
    const { links } = this.context;
    const origins = this.origins(line);
    const number = el("span", "kx-number", `${line}`);
    const text = code(this.lines[line - 1], this.listing.spans[line - 1]);
    // Inductor nests its C++ six braces deep, so indentation is drawn at half width.
    if (this.listing.language === "cpp") {
      text.style.marginLeft = `${-this.lines[line - 1].search(/[^ ]|$/) / 2}ch`;
    }
    const row = el("div", "kx-row", number, text);
    row.style.top = `${(line - 1) * ROW}px`;
    if (origins.length) {
      number.title = `From source line ${links.where(origins) || "unknown"}`;
      links.colour(row, origins);
      links.attach(row, { label: `${this.owner}, line ${line}`, origins });
      links.light(row, origins);
    }
    return row;
  }

  /** Marks beside the scroll bar: where the pinned lines are, or else all linked ones. */
  private drawRuler(): void {
    const { links } = this.context;
    const height = this.scroller.clientHeight;
    const scale = height / this.lines.length;
    Object.assign(this.ruler, { width: 6, height }); // which also clears it
    const canvas = this.ruler.getContext("2d");
    if (!canvas || scale >= ROW) return;
    let drawn = -1;
    for (const line of links.pinned ? this.matched.lines : this.linked) {
      const y = Math.floor((line - 1) * scale);
      if (y === drawn) continue;
      drawn = y;
      canvas.fillStyle = links.colours(this.origins(line))[0] ?? "#888";
      canvas.fillRect(0, y, 6, Math.max(2, Math.ceil(scale)));
    }
  }

  private async copyText(): Promise<void> {
    this.copy.textContent = await navigator.clipboard.writeText(this.listing.text).then(
      () => "Copied",
      () => "Not allowed",
    );
    setTimeout(() => this.copy.replaceChildren("Copy"), 1500);
  }
}
