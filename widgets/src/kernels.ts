// The kernels: a table, above the chosen one's code and its later stages.

import { el } from "./dom";
import { launches } from "./facts";
import { count, rough } from "./format";
import { KernelPane } from "./kernel";
import type { Kernel, Target } from "./messages";
import { type Context, Deck, type Pane, type Spot } from "./pane";
import { splitter } from "./splitter";
import { KernelTable, type Sort } from "./table";

const FEW = 6; // kernels. So small a cell is read for its code, more than for its estimate.

/** What the user has chosen. It outlives the pane, which is made again for each module. */
export interface Choices {
  kernel?: number;
  /** The pin under which that kernel was chosen. Any other pin may choose another. */
  pin?: unknown;
  stage?: string;
  sort?: Sort;
}

export class KernelsPane implements Pane {
  readonly el: HTMLElement;
  private readonly table: KernelTable;
  private readonly deck: Deck;
  private readonly panes = new Map<number, KernelPane>();
  private readonly observer = new ResizeObserver(() => requestAnimationFrame(() => this.resized()));
  private chosen = -1;
  private isVisible = false;

  constructor(
    private readonly context: Context,
    private readonly target: Target,
    private readonly kernels: Kernel[],
    private readonly choices: Choices,
  ) {
    this.table = new KernelTable(context.links, kernels, choices, (index) => this.pick(index));
    this.deck = new Deck(context);
    const divider = splitter(this.table.el, (height) => {
      Object.assign(this.table.el.style, { height: `${height}px`, maxHeight: "90%" });
    });
    this.el = el("div", "kx-kernels", this.table.el, divider, this.deck.el);
    // The kernel stays chosen through a click that narrows to its module, or pins one of its lines.
    for (const capture of [true, false]) {
      this.deck.el.addEventListener("click", () => this.insist(this.chosen), { capture });
    }
    this.observer.observe(this.table.el);
    this.choose(this.opening());
  }

  /** Shows this kernel even if the present pin is on another. */
  insist(index: number): void {
    Object.assign(this.choices, { kernel: index, pin: this.context.links.pinned });
    this.choose(index);
  }

  /** Writes the table again, after its estimates have arrived. */
  refill(): void {
    this.table.refill();
    if (this.context.links.pinned) return;
    this.choose(this.opening());
    this.showSource();
  }

  height(): number {
    return this.table.height() + this.deck.height();
  }

  paint(): void {
    this.table.paint();
    this.deck.paint();
  }

  /** Steps go from kernel to kernel if several match, and otherwise from line to line. */
  reveal(step?: 1 | -1): void {
    const matches = this.matches();
    const at = matches.indexOf(this.chosen);
    const isFree = this.choices.pin !== this.context.links.pinned;
    if (step && matches.length > (at < 0 ? 0 : 1)) {
      this.pick(matches[at < 0 ? 0 : (at + step + matches.length) % matches.length]);
    } else if (!step && matches.length && isFree) {
      this.choose(this.likeliest(matches));
      this.context.showSource?.([]); // the source shows the pin, and stays still
    }
    this.table.mark(this.chosen);
    this.deck.reveal(this.chosen === matches[at] ? step : undefined);
  }

  goTo(spot: Spot): void {
    if (spot.kernel !== undefined) this.choices.stage = spot.stage;
    this.choose(spot.kernel ?? this.chosen);
    this.deck.goTo(spot);
    this.insist(this.chosen);
  }

  status(): string {
    const listed = this.table.order.map((index) => this.kernels[index]);
    const all = count(listed.length, "kernel");
    if (this.context.links.pinned) return `${this.matches().length} of ${all}`;
    if (this.context.links.scope) return `${all} of the cell's ${this.kernels.length}`;
    const eager = listed.filter((kernel) => kernel.eager).length;
    const library = listed.filter((kernel) => kernel.language === "library").length - eager;
    const total = listed
      .filter((kernel) => this.target.name === "cpu" || kernel.language !== "cpp")
      .reduce((sum, kernel) => sum + launches(kernel), 0);
    const { waiting = 0, seconds } = (!this.target.times && this.target.outlook.estimate) || {};
    return [
      total > listed.length ? `${all} in ${total.toLocaleString("en")} launches` : all,
      library && `${library} from a library`,
      eager && (eager < listed.length ? `${eager} eager` : "all eager"),
      waiting > (seconds ?? 0) / 100 && `${rough(waiting)} of waits for the host`,
    ]
      .filter(Boolean)
      .join(", ");
  }

  dispose(): void {
    this.observer.disconnect();
    this.deck.dispose();
  }

  /** Returns the dearest kernel or else the first generated one, as a call has nothing to read. */
  private opening(): number {
    const { kernels, choices, table } = this;
    if (choices.kernel !== undefined && table.order.includes(choices.kernel)) return choices.kernel;
    const launched = [...table.order].sort((a, b) => a - b);
    const generated = launched.find((index) => kernels[index].language !== "library");
    const dearest = kernels.length > FEW || this.target.times ? table.dearest() : undefined;
    return dearest ?? generated ?? launched[0];
  }

  private matches(): number[] {
    return this.table.order.filter((i) => this.context.links.matches(this.kernels[i].origins));
  }

  /** Returns the match that does the pinned work itself, rather than preparing or following it. */
  private likeliest(matches: number[]): number {
    const { kernels, context } = this;
    const { links } = context;
    // PyTorch's backward kernels have the origins of the forward operations.
    const isBackward = Boolean(
      links.pinned?.backward ?? links.pinned?.operator?.stage.endsWith("_backward"),
    );
    const calls = matches.map((i) => kernels[i]).filter(({ language }) => language === "library");
    const called = new Set(calls.flatMap(({ origins }) => origins));
    const rank = (index: number) => {
      const { backward, language, origins, main } = kernels[index];
      const hasMore = links.matches(origins.filter((id) => !called.has(id)));
      const tests = [backward === isBackward, language !== "library" && hasMore];
      tests.push(language === "library", links.matches(main), index === this.chosen);
      return tests.reduce((score, passes) => 2 * score + Number(passes), 0); // the first counts most
    };
    return matches.reduce((best, index) => (rank(index) > rank(best) ? index : best));
  }

  private pick(kernel: number): void {
    const { name: label, origins, main } = this.kernels[kernel];
    this.insist(kernel);
    this.context.showSource?.(main);
    this.context.chose?.({ label, origins, facts: { kernel, target: this.target.name } });
  }

  private choose(index: number): void {
    if (index === this.chosen) return;
    const { context, target, kernels, choices, table } = this;
    const pane =
      this.panes.get(index) ??
      new KernelPane(context, target.name, kernels[index], index, choices, () =>
        table.refill(index),
      );
    this.panes.set(index, pane);
    this.chosen = index;
    pane.follow();
    this.deck.show(`${index}`, () => pane);
    table.mark(index);
  }

  private resized(): void {
    const wasVisible = this.isVisible;
    this.isVisible = this.table.el.offsetHeight > 0;
    this.table.mark(this.chosen);
    if (this.isVisible !== wasVisible && this.el.isConnected) this.showSource();
  }

  /** Shows the line of a kernel that nobody clicked, unless that would hide a pin or a finding. */
  private showSource(): void {
    const { links, showSource } = this.context;
    if (links.trace.columns.indexOf(this.target) > 0) return; // the first column has the say
    const isTaken = links.pinned || (this.target.findings.length && !links.scope);
    showSource?.(this.isVisible && !isTaken ? this.kernels[this.chosen].main : []);
  }
}
