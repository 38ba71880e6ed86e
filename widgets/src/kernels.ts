// The kernels: a table in launch order, above the chosen one's code and its later stages.

import { el, scrollWithin } from "./dom";
import { count } from "./format";
import { KernelPane } from "./kernel";
import type { Kernel } from "./messages";
import { type Context, Deck, type Pane, type Spot } from "./pane";
import { splitter } from "./splitter";
import { cells, headings, launches, resources } from "./table";

const ROW = 22; // pixels, of the table
const MOST_ROWS = 6.5; // half a row shows that there are more

export class KernelsPane implements Pane {
  readonly el: HTMLElement;
  private readonly table: HTMLElement;
  private readonly rows: HTMLElement[];
  private readonly deck: Deck;
  private readonly usual: string;
  private readonly observer = new ResizeObserver(() => this.scrollToChosen());
  private chosen = 0;
  private insisted: unknown;

  constructor(
    private readonly context: Context,
    private readonly target: string,
    private readonly kernels: Kernel[],
  ) {
    // A library call has nothing to read, so open on the first generated kernel.
    const generated = kernels.findIndex((kernel) => kernel.language !== "library");
    this.usual = kernels[generated]?.language ?? "";
    const head = el("div", "kx-kernel-head", ...headings());
    this.rows = kernels.map((kernel, index) => this.row(kernel, index));
    this.table = el("div", "kx-kernel-table", head, ...this.rows);
    this.table.style.height = `${this.tableHeight()}px`;
    this.table.tabIndex = 0;
    this.table.onkeydown = (event) => {
      const next = this.chosen + ({ ArrowDown: 1, ArrowUp: -1 }[event.key] ?? Number.NaN);
      if (!kernels[next]) return;
      event.preventDefault();
      this.pick(next);
    };
    this.deck = new Deck(context);
    const divider = splitter(this.table, (height) => {
      Object.assign(this.table.style, { height: `${height}px`, maxHeight: "90%" });
    });
    this.el = el("div", "kx-kernels", this.table, divider, this.deck.el);
    // Inductor names a Triton or C++ kernel after its operations, so those can go first.
    this.table.classList.toggle(
      "kx-telling-names",
      /^(triton|cpp)_/.test(kernels[generated]?.name),
    );
    this.dropEmptyColumns();
    this.observer.observe(this.table);
    this.choose(Math.max(0, generated));
  }

  /** Shows this kernel even if the present pin is on another. */
  insist(index: number): void {
    this.insisted = this.context.links.pinned;
    this.choose(index);
  }

  /** Writes the table's rows again, after their estimates have arrived. */
  refill(): void {
    for (const index of this.rows.keys()) this.fill(this.rows[index], index);
    this.dropEmptyColumns();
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
    const free = step || this.insisted !== this.context.links.pinned;
    const generated = matches.find((i) => this.kernels[i].language !== "library");
    if (at < 0 && matches.length && free) this.choose(generated ?? matches[0]);
    else if (step && matches.length > 1) {
      this.choose(matches[(at + step + matches.length) % matches.length]);
    } else {
      this.scrollToChosen();
      this.deck.reveal(step);
    }
  }

  goTo(spot: Spot): void {
    this.insist(spot.kernel ?? this.chosen);
    this.deck.goTo(spot);
  }

  status(): string {
    const all = count(this.kernels.length, "kernel");
    if (this.context.links.pinned) return `${this.matches().length} of ${all}`;
    const eager = this.kernels.filter((kernel) => kernel.eager).length;
    const library = this.kernels.filter((kernel) => kernel.language === "library").length - eager;
    const total = this.kernels
      .filter((kernel) => this.target === "cpu" || kernel.language !== "cpp")
      .reduce((sum, kernel) => sum + launches(kernel), 0);
    return [
      total > this.kernels.length ? `${all} in ${total.toLocaleString("en")} launches` : all,
      library && `${library} from a library`,
      eager && (eager < this.kernels.length ? `${eager} eager` : "all eager"),
    ]
      .filter(Boolean)
      .join(", ");
  }

  dispose(): void {
    this.observer.disconnect();
    this.deck.dispose();
  }

  private tableHeight(): number {
    return (Math.min(this.kernels.length, MOST_ROWS) + 1) * ROW;
  }

  private matches(): number[] {
    return this.kernels.flatMap((k, i) => (this.context.links.matches(k.origins) ? [i] : []));
  }

  private pick(kernel: number): void {
    const { name: label, origins } = this.kernels[kernel];
    this.choose(kernel);
    this.context.chose?.({ label, origins, facts: { kernel, target: this.target } });
  }

  private choose(index: number): void {
    this.rows[this.chosen].ariaCurrent = null;
    this.chosen = index;
    this.rows[index].ariaCurrent = "true";
    this.deck.show(`${index}`, () => this.codePane(index));
    this.scrollToChosen();
  }

  private scrollToChosen(): void {
    scrollWithin(this.table, this.rows[this.chosen], ROW);
  }

  private dropEmptyColumns(): void {
    const any = (has: (kernel: Kernel) => unknown) => this.kernels.some(has);
    const { classList } = this.table;
    classList.toggle("kx-no-grid", !any((kernel) => kernel.launch));
    classList.toggle("kx-no-group", !any((kernel) => kernel.launch?.group));
    classList.toggle("kx-no-time", !any((kernel) => kernel.seconds));
    classList.toggle("kx-no-estimate", !any((kernel) => kernel.estimated));
    classList.toggle("kx-no-regs", !any(resources));
  }

  private row(kernel: Kernel, index: number): HTMLElement {
    const { links } = this.context;
    const row = el("div", "kx-kernel");
    this.fill(row, index);
    links.colour(row, kernel.origins);
    row.style.setProperty("--kx-heat", `${(kernel.seconds ?? 0) / (links.seconds || 1)}`);
    links.attachHover(row, { label: kernel.name, origins: kernel.origins });
    row.onclick = () => this.pick(index);
    return row;
  }

  private fill(row: HTMLElement, index: number): void {
    const kernel = this.kernels[index];
    row.replaceChildren(...cells(kernel, this.context.links, this.usual));
    row.style.setProperty("--kx-estimated", `${kernel.estimated?.[1] ?? 0}`);
  }

  private codePane(index: number): Pane {
    return new KernelPane(this.context, this.target, this.kernels[index], index, () => {
      this.fill(this.rows[index], index);
      this.dropEmptyColumns();
    });
  }
}
