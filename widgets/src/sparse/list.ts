// A buffer of any length as a table that holds only its visible rows, and fetches them by the page.

import { el } from "../dom";
import { clamp } from "../format";
import { type Item, PAGE } from "./messages";

const ROW = 18; // pixels
const MOST_ROWS = 22;
const MOST_PAGES = 64;

export class List {
  readonly el: HTMLElement;
  onPoint = (_at: number, _item: Item | null) => {};
  onClick = (_at: number, _item: Item) => {};
  private readonly body = el("tbody");
  private readonly bar = Object.assign(el("input"), { type: "range" });
  private readonly rows: HTMLTableRowElement[];
  private readonly pages = new Map<number, Item[]>();
  private marks: Record<string, (at: number) => boolean> = {};
  private first = 0;
  private cursor = 0; // the row that the keyboard is on
  private fetching = false;

  constructor(
    names: string[],
    private readonly length: number,
    private readonly label: (at: number) => string,
    private readonly fetch: (page: number) => Promise<Item[]>,
  ) {
    this.rows = Array.from({ length: Math.min(MOST_ROWS, length) }, (_, i) => {
      const row = el("tr", "", ...names.map((_name, column) => el(column ? "td" : "th")));
      row.onpointerenter = () => this.onPoint(this.first + i, this.item(this.first + i) ?? null);
      row.onclick = () => this.choose(this.first + i);
      return row;
    });
    this.body.append(...this.rows);
    this.body.onpointerleave = () => this.onPoint(-1, null);
    const head = el("thead", "", el("tr", "", ...names.map((name) => el("th", "", name))));
    const table = el("table", "", head, this.body);
    table.tabIndex = 0;
    table.ariaLabel = `${names[1]}: the arrow keys move, and Enter selects`;
    table.onkeydown = (event) => this.press(event);
    table.onfocus = () => table.matches(":focus-visible") && this.moveTo(this.inView(this.cursor));
    table.onblur = () => this.onPoint(-1, null);
    this.el = el("div", "kx-buffer", table, length > MOST_ROWS && this.bar);
    this.el.dataset.buffer = names[1];
    // A scroll bar of the browser's own can't span millions of rows.
    Object.assign(this.bar, { max: length - MOST_ROWS, value: 0, ariaLabel: `Scroll ${names[1]}` });
    this.bar.tabIndex = -1; // the table has the keys
    this.bar.oninput = () => this.scrollTo(Number(this.bar.value));
    const wheel = (event: WheelEvent) => {
      const before = this.first;
      const rows = Math.ceil(Math.abs(event.deltaY) / (event.deltaMode ? 1 : ROW));
      this.scrollTo(before + Math.sign(event.deltaY) * rows);
      if (this.first !== before) event.preventDefault();
    };
    this.el.addEventListener("wheel", wheel, { passive: false });
    this.paint();
  }

  start(firstPage: Item[]): void {
    this.pages.set(0, firstPage);
    this.paint();
  }

  async get(at: number): Promise<Item | undefined> {
    const page = Math.floor(at / PAGE);
    if (!this.pages.has(page)) this.pages.set(page, await this.fetch(page));
    const [, oldest] = this.pages.keys();
    if (this.pages.size > MOST_PAGES) this.pages.delete(oldest);
    return this.item(at);
  }

  /** Gives each class to the rows for which its test holds. */
  mark(marks: Record<string, (at: number) => boolean>): void {
    this.marks = marks;
    this.paint();
  }

  reveal(at: number): void {
    if (at < this.first || at >= this.first + MOST_ROWS) this.scrollTo(at - 6);
  }

  async scrollTo(first: number): Promise<void> {
    this.first = clamp(first, 0, this.length - this.rows.length);
    this.bar.value = `${this.first}`;
    this.paint();
    if (this.fetching) return;
    this.fetching = true;
    try {
      const ends = () => (this.length ? [this.first, this.first + this.rows.length - 1] : []);
      const missing = () => ends().find((at) => !this.pages.has(Math.floor(at / PAGE)));
      for (let at = missing(); at !== undefined; at = missing()) {
        await this.get(at);
        this.paint();
      }
    } finally {
      this.fetching = false;
    }
  }

  private press(event: KeyboardEvent): void {
    const [at, page] = [this.inView(this.cursor), this.rows.length];
    const steps = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page };
    const by = { ...steps, Home: -this.length, End: this.length }[event.key];
    if (by !== undefined) this.moveTo(at + by);
    else if (event.key === "Enter" || event.key === " ") this.choose(at);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  private async moveTo(to: number): Promise<void> {
    if (!this.length) return;
    const at = clamp(to, 0, this.length - 1);
    this.cursor = at;
    await this.scrollTo(clamp(this.first, at - this.rows.length + 1, at));
    if (this.cursor === at) this.onPoint(at, this.item(at) ?? null);
  }

  private inView(at: number): number {
    return clamp(at, this.first, this.first + this.rows.length - 1);
  }

  private choose(at: number): void {
    this.cursor = at;
    const item = this.item(at);
    if (item) this.onClick(at, item);
  }

  private item(at: number): Item | undefined {
    return this.pages.get(Math.floor(at / PAGE))?.[at % PAGE];
  }

  private paint(): void {
    for (const [i, row] of this.rows.entries()) {
      const [at, item] = [this.first + i, this.item(this.first + i)];
      const marks = Object.keys(this.marks).filter((name) => this.marks[name](at));
      if (at === this.inView(this.cursor)) marks.push("kx-cursor");
      row.className = [...marks, ...(item?.states ?? []).map((state) => `kx-is-${state}`)].join(
        " ",
      );
      for (const [column, cell] of Array.from(row.cells).entries()) {
        const text = column ? (item?.texts[column - 1] ?? "") : this.label(at);
        if (cell.textContent !== text) cell.textContent = cell.title = text;
      }
    }
    // Columns only widen, so that nothing shifts under the pointer.
    for (const cell of this.el?.isConnected ? this.el.querySelectorAll("thead th") : []) {
      const head = cell as HTMLElement;
      head.style.minWidth = `${head.offsetWidth}px`;
    }
  }
}
