// The kernels: a table in launch order, above the chosen one's code and its later stages.

import { onDemand } from "./demand";
import { el, scrollWithin, Tabs } from "./dom";
import { bytes, count, operation, tally } from "./format";
import { type Context, Deck, type Pane } from "./pane";
import { TextPane } from "./text";
import type { Kernel } from "./wire";

const ROW = 22; // pixels, of the table
const MOST_ROWS = 7.5; // half a row shows that there are more

export class KernelsPane implements Pane {
  readonly el: HTMLElement;
  private readonly table: HTMLElement;
  private readonly rows: HTMLElement[];
  private readonly deck: Deck;
  private chosen = 0;

  constructor(
    private readonly context: Context,
    private readonly kernels: Kernel[],
  ) {
    const titles = ["Kernel", "Operations", "Lines", "Reads", "Writes"];
    const head = el("div", "kx-kernel-head", ...titles.map((title) => el("span", "", title)));
    this.rows = kernels.map((kernel, index) => this.row(kernel, index));
    this.table = el("div", "kx-kernel-table", head, ...this.rows);
    this.table.style.height = `${this.tableHeight()}px`;
    this.table.tabIndex = 0;
    this.table.onkeydown = (event) => {
      const next = this.chosen + ({ ArrowDown: 1, ArrowUp: -1 }[event.key] ?? Number.NaN);
      if (!kernels[next]) return;
      event.preventDefault();
      this.choose(next);
    };
    this.deck = new Deck(context);
    this.el = el("div", "kx-kernels", this.table, this.deck.el);
    // A library call has nothing to read, so open on the first generated kernel.
    const generated = kernels.findIndex((kernel) => kernel.language !== "library");
    this.choose(Math.max(0, generated));
  }

  height(): number {
    return this.tableHeight() + this.deck.height();
  }

  paint(): void {
    for (const [i, row] of this.rows.entries()) {
      this.context.links.light(row, this.kernels[i].origins);
    }
    this.deck.paint();
  }

  /** Steps go from kernel to kernel if several match, and otherwise from line to line. */
  reveal(step?: 1 | -1): void {
    const matches = this.matches();
    const at = matches.indexOf(this.chosen);
    if (at < 0 && matches.length) this.choose(matches[0]);
    else if (step && matches.length > 1) {
      this.choose(matches[(at + step + matches.length) % matches.length]);
    } else {
      scrollWithin(this.table, this.rows[this.chosen], ROW);
      this.deck.reveal(step);
    }
  }

  status(): string {
    const all = count(this.kernels.length, "kernel");
    if (this.context.links.pinned) return `${this.matches().length} of ${all}`;
    const library = this.kernels.filter((kernel) => kernel.language === "library").length;
    return library ? `${all}, ${library} of them from a library` : all;
  }

  tools(): HTMLElement[] {
    return this.deck.tools();
  }

  dispose(): void {
    this.deck.dispose();
  }

  private tableHeight(): number {
    return (Math.min(this.kernels.length, MOST_ROWS) + 1) * ROW;
  }

  private matches(): number[] {
    return this.kernels.flatMap((k, i) => (this.context.links.matches(k.origins) ? [i] : []));
  }

  private choose(index: number): void {
    this.rows[this.chosen].ariaCurrent = null;
    this.chosen = index;
    this.rows[index].ariaCurrent = "true";
    this.deck.show(`${index}`, () => kernelPane(this.context, this.kernels[index], index));
    scrollWithin(this.table, this.rows[index], ROW);
  }

  private row(kernel: Kernel, index: number): HTMLElement {
    const { links } = this.context;
    const cell = (text: string) => Object.assign(el("span", "", text), { title: text });
    const tags = [
      kernel.language,
      kernel.backward && "backward",
      kernel.calls > 1 && `×${kernel.calls}`,
    ].map((tag) => tag && el("span", "kx-tag", tag));
    const row = el(
      "div",
      "kx-kernel",
      el("span", "kx-kernel-name", cell(kernel.name), ...tags),
      cell(tally(kernel.ops.map(operation))),
      cell(links.where(kernel.origins, true)),
      cell(bytes(kernel.bytes_read)),
      cell(bytes(kernel.bytes_written)),
    );
    links.colour(row, kernel.origins);
    links.attachHover(row, { label: kernel.name, origins: kernel.origins });
    row.onclick = () => this.choose(index);
    return row;
  }
}

function kernelPane(context: Context, kernel: Kernel, index: number): Pane {
  const deck = new Deck(context);
  const own = kernel.language;
  const choose = (name: string) => {
    tabs.mark(name);
    deck.show(name, () =>
      name === own
        ? new TextPane(context, kernel)
        : onDemand(
            context,
            kernel.stages[name],
            ["kernels", index, name],
            (stage) => new TextPane(context, stage, `${kernel.name}, ${name}`),
          ),
    );
  };
  const later = Object.keys(kernel.stages);
  const tabs = new Tabs("kx-switch", [own, ...later], choose);
  const title = el("span", "kx-kernel-title", kernel.name);
  const calls = kernel.calls > 1 && el("span", "kx-dim", `launched from ${kernel.calls} places`);
  const bar = el("div", "kx-kernel-bar", title, calls, later.length > 0 && tabs.el);
  choose(own);
  return {
    el: el("div", "kx-kernel-code", bar, deck.el),
    height: () => deck.height() + 30,
    paint: () => deck.paint(),
    reveal: (step) => deck.reveal(step),
    tools: () => deck.tools(),
    dispose: () => deck.dispose(),
  };
}
