// The table of kernels, which any of its columns can sort.

import { button, el, scrollWithin } from "./dom";
import { launches, operations, resources } from "./facts";
import { bytes, duration, metric, rough } from "./format";
import type { Links } from "./links";
import type { Kernel } from "./messages";

const ROW = 20; // pixels
const MOST_ROWS = 24.5; // half a row shows that there are more

export interface Sort {
  by: TableColumn;
  isReversed: boolean;
}

interface TableColumn {
  title: string;
  help: string;
  text(kernel: Kernel, index: number): string;
  /** Orders the rows, the least first. A kernel that has no value comes last either way. */
  key(kernel: Kernel, index: number): number | string | undefined;
}

/** Makes a column of amounts, which sorts the largest first. */
function figure(
  title: string,
  help: string,
  amount: (kernel: Kernel) => number | null | undefined,
  text: (kernel: Kernel) => string,
): TableColumn {
  return { title, help, text, key: (k) => (amount(k) == null ? undefined : -Number(amount(k))) };
}

function size(title: string, help: string, of: "grid" | "group"): TableColumn {
  const sides = (kernel: Kernel) => (kernel.config ?? kernel).launch?.[of];
  const product = (kernel: Kernel) => sides(kernel)?.reduce((a, b) => a * b, 1);
  return figure(title, help, product, (kernel) => sides(kernel)?.join("×") ?? "");
}

const ORDER: TableColumn = {
  title: "#",
  help: "Its place in launch order, and in t.kernels",
  text: (_, index) => `${index}`,
  key: (_, index) => index,
};
const WHAT: TableColumn = {
  title: "Kernel",
  help: "What it does",
  text: (k) => k.what,
  key: (k) => k.what,
};
const WHERE: TableColumn = {
  title: "Where",
  help: "The module, or else the line, that most of it comes from",
  text: (k) => k.where,
  key: (k) => k.where || undefined,
};
const TIME = figure(
  "Time",
  "Measured, in all of its calls",
  (k) => k.seconds,
  (k) => (k.seconds === undefined ? "" : duration(k.seconds)),
);
const ESTIMATE = figure(
  "Estimate",
  "Estimated, in all of its calls, without any wait for the host to launch them",
  (k) => k.atLeast ?? k.estimated?.[0],
  (k) => (k.atLeast ? `≥${duration(k.atLeast, 2)}` : k.estimated ? rough(k.estimated[0]) : ""),
);
const registers = (kernel: Kernel) => resources(kernel)?.registers;

// The style sheet drops columns by title as the table narrows.
const COLUMNS = [
  ORDER,
  WHAT,
  WHERE,
  TIME,
  ESTIMATE,
  figure(
    "FLOPs",
    "Per call",
    (k) => k.flops,
    (k) => metric(k.flops),
  ),
  figure(
    "Reads",
    "Per call",
    (k) => k.bytes_read,
    (k) => bytes(k.bytes_read),
  ),
  figure(
    "Writes",
    "Per call",
    (k) => k.bytes_written,
    (k) => bytes(k.bytes_written),
  ),
  size("Grid", "Programs for Triton; threads for Metal and the CPU", "grid"),
  size("Group", "Threads in a group", "group"),
  figure("Regs", "Registers per thread", registers, (k) => `${registers(k) ?? ""}`),
];

const inOrder = new Intl.Collator("en", { numeric: true }).compare;

export class KernelTable {
  readonly el = el("div", "kx-kernel-table");
  /** The indices of the chosen module's kernels, from the top row down. */
  order: number[];
  private readonly head = el("div", "kx-kernel-head");
  private readonly rows = new Map<number, HTMLElement>();
  private readonly usual: string;
  private columns: TableColumn[] = [];
  private marked = -1;

  constructor(
    private readonly links: Links,
    private readonly kernels: Kernel[],
    private readonly choices: { sort?: Sort },
    onPick: (index: number) => void,
  ) {
    this.usual = kernels.find(({ language }) => language !== "library")?.language ?? "";
    this.order = [...kernels.keys()].filter((index) => links.inScope(kernels[index].origins));
    for (const index of this.order) {
      const { name: label, origins } = kernels[index];
      const row = el("div", "kx-kernel");
      links.colour(row, origins);
      links.attachHover(row, { label, origins });
      row.onclick = () => onPick(index);
      this.rows.set(index, row);
    }
    this.el.style.height = `${this.height()}px`;
    this.el.tabIndex = 0;
    this.el.onkeydown = (event) => {
      const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!by) return;
      event.preventDefault();
      onPick(this.order[this.order.indexOf(this.marked) + by] ?? this.marked);
    };
    this.el.append(this.head);
    this.refill();
  }

  height(): number {
    return (Math.min(this.order.length, MOST_ROWS) + 1) * ROW;
  }

  /** Returns the kernel with the most measured or estimated time, if there are any times. */
  dearest(): number | undefined {
    const by = this.time();
    return by && this.sorted({ by, isReversed: false })[0];
  }

  /** Writes one row again, or all of them if they need other columns now. */
  refill(only?: number): void {
    const columns = COLUMNS.filter(({ key }) =>
      this.order.some((index) => key(this.kernels[index], index) !== undefined),
    );
    const isSame = only !== undefined && columns.length === this.columns.length;
    this.columns = columns;
    for (const index of isSame ? [only] : this.order) this.fill(index);
    const most = (text: (kernel: Kernel) => string) =>
      this.order.reduce((n, index) => Math.max(n, text(this.kernels[index]).length), 0);
    this.el.style.setProperty("--kx-what", `${most((k) => [k.what, ...this.tags(k)].join("  "))}`);
    this.el.style.setProperty("--kx-where", `${most((k) => k.where)}`);
    if (!isSame) this.sort();
  }

  /** Shows which kernel is chosen, and scrolls to it. */
  mark(index: number): void {
    this.rows.get(this.marked)?.removeAttribute("aria-current");
    this.marked = index;
    const row = this.rows.get(index);
    row?.setAttribute("aria-current", "true");
    if (row) scrollWithin(this.el, row, ROW);
  }

  paint(): void {
    for (const [index, row] of this.rows) this.links.light(row, this.kernels[index].origins);
  }

  private time(): TableColumn | undefined {
    return [TIME, ESTIMATE].find((column) => this.columns.includes(column));
  }

  private sorted({ by, isReversed }: Sort): number[] {
    const keys = this.kernels.map(by.key);
    return [...this.rows.keys()].sort((i, j) => {
      const [a, b] = [keys[i], keys[j]];
      if (a === undefined || b === undefined) return +(a === undefined) - +(b === undefined);
      const sign = typeof a === "string" ? inOrder(a, `${b}`) : a - Number(b);
      return isReversed ? -sign : sign;
    });
  }

  private sort(): void {
    const sort = this.choices.sort ?? { by: this.time() ?? ORDER, isReversed: false };
    this.order = this.sorted(sort);
    for (const index of this.order) this.el.append(this.rows.get(index) ?? "");
    const heading = (by: TableColumn) => {
      const isSorted = by === sort.by;
      const element = button(by.title, () => {
        this.choices.sort = { by, isReversed: isSorted && !sort.isReversed };
        this.sort();
        this.el.scrollTop = 0;
        this.el.focus({ preventScroll: true });
      });
      element.className = styleOf(by);
      element.title = `${by.help}. Click to sort by it.`;
      const rises = [ORDER, WHAT, WHERE].includes(by) !== sort.isReversed;
      if (isSorted) element.dataset.sort = rises ? "↑" : "↓";
      return element;
    };
    this.head.replaceChildren(...this.columns.map(heading));
  }

  /** A kernel gets a tag for its language, unless that is the usual one. */
  private tags(kernel: Kernel): string[] {
    const { usual } = this;
    const spills = resources(kernel)?.spills;
    return [
      spills && `spills ${spills}`,
      kernel.backward && "backward",
      launches(kernel) > 1 && `×${launches(kernel)}`,
      kernel.eager ? usual !== "" && "eager" : kernel.language !== usual && kernel.language,
      kernel.phase,
    ].flatMap((tag) => tag || []);
  }

  private fill(index: number): void {
    const kernel = this.kernels[index];
    const tags = this.tags(kernel).map((tag) =>
      el("span", tag.startsWith("spills") ? "kx-tag kx-spill" : "kx-tag", tag),
    );
    const cells = this.columns.map((column) => {
      const text = column.text(kernel, index);
      const cell = el("span", styleOf(column), el("bdi", "", text));
      cell.title = column === WHERE ? kernel.module || text : text;
      if (column !== WHAT) return cell;
      cell.append(...tags);
      cell.title = [[text, ...this.tags(kernel)].join(", "), kernel.name, operations(kernel)]
        .filter(Boolean)
        .join("\n");
      return cell;
    });
    const row = this.rows.get(index);
    row?.replaceChildren(...cells);
    row?.style.setProperty("--kx-heat", `${(kernel.seconds ?? 0) / (this.links.seconds || 1)}`);
    row?.style.setProperty("--kx-estimated", `${kernel.estimated?.[1] ?? 0}`);
  }
}

function styleOf({ title }: TableColumn): string {
  const named = { "#": "kernel-index", Kernel: "kernel-name", Where: "kernel-where" }[title];
  return `kx-${named ?? title.toLowerCase()}`;
}
