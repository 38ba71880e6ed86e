// A list of rows whose folds, and whose kernels' code, come from Python when they are opened.

import { el } from "../dom";
import { count, number } from "../format";
import type { Path, Requests } from "../requests";
import type { Fold, Item, ListName, Pair, Row } from "./messages";
import { codeRow, pairRow, sourceRow } from "./rows";

export class List {
  readonly el = el("div", "kx-pairs");
  /** The operation or kernel that each element stands for. */
  readonly pairs = new Map<HTMLElement, Pair>();

  constructor(
    readonly name: ListName,
    private readonly requests: Requests,
    rows: Row[],
  ) {
    this.el.append(...this.draw(rows));
  }

  /** Show or hide a kernel's code, below its row. */
  async toggleCode(row: HTMLElement, index: number): Promise<void> {
    const wasOpen = row.ariaExpanded === "true";
    row.ariaExpanded = `${!wasOpen}`;
    if (wasOpen) return row.nextElementSibling?.remove();
    const holder = el("div", "kx-kernel-code");
    row.after(holder);
    const rows = await this.ask([index], holder);
    if (rows) holder.replaceChildren(new List(index, this.requests, rows).el);
  }

  private draw(rows: Row[]): HTMLElement[] {
    const shown: Item[] = [];
    return abreast(rows).flatMap(([row, beside]) => {
      if ("code" in row) return codeRow(row);
      if (Array.isArray(row)) {
        shown.length = 0;
        return this.fold(row);
      }
      const source = sourceRow(beside ? [row.sides[0], beside.sides[1]] : row.sides, shown);
      const own = this.pair(row);
      return [source ?? [], beside ? el("div", "kx-replaced", own, this.pair(beside)) : own].flat();
    });
  }

  private pair(pair: Pair): HTMLElement {
    const element = pairRow(pair);
    element.tabIndex = -1;
    if (this.name === "kernel") element.ariaExpanded = "false";
    this.pairs.set(element, pair);
    return element;
  }

  private fold([start, stop, differing]: Fold): HTMLElement {
    const noun = this.name === "operation" || this.name === "kernel" ? this.name : "line";
    const label = differing
      ? `${count(stop - start, `more ${noun}`)}, of which ${number(differing)} differ`
      : count(stop - start, `unchanged ${noun}`);
    const element = el("div", "kx-folded kx-stop", label);
    element.role = "button";
    element.tabIndex = -1;
    element.onclick = async () => {
      if (element.ariaBusy === "true") return;
      const rows = await this.ask([this.name, start, stop], element);
      if (!rows) return;
      const drawn = this.draw(rows);
      const hadFocus = element.matches(":focus");
      element.after(...drawn);
      const next = drawn.find((each) => each.matches(".kx-stop"));
      const scroller = element.closest<HTMLElement>(".kx-diff-scroller");
      if (hadFocus) (next ?? scroller)?.focus({ preventScroll: true });
      element.remove();
    };
    return element;
  }

  /** Progress, and then any error, shows in `notice`. */
  private async ask(want: Path, notice: HTMLElement): Promise<Row[] | null> {
    const say = (text: string) => {
      notice.textContent = text;
    };
    say("Asking the kernel");
    notice.ariaBusy = "true";
    try {
      return await this.requests.ask<Row[]>(want, say).answer;
    } catch (error) {
      say(error instanceof Error ? error.message : `${error}`);
      return null;
    } finally {
      notice.ariaBusy = "false";
    }
  }
}

/** Within each run of removals and additions, puts an addition beside each removal. */
function abreast(rows: Row[]): [Row, Pair?][] {
  const lines: [Row, Pair?][] = [];
  const [removed, added]: Pair[][] = [[], []];
  const endRun = () => {
    for (const row of removed.splice(0)) lines.push([row, added.shift()]);
    for (const row of added.splice(0)) lines.push([row]);
  };
  for (const row of rows) {
    if ("sides" in row && row.sides.includes(null)) (row.sides[0] ? removed : added).push(row);
    else {
      endRun();
      lines.push([row]);
    }
  }
  endRun();
  return lines;
}
