// Two traces compared: the figures above, and below them operations or kernels side by side.

import { button, el, frame, prose, scrollWithin } from "../dom";
import { number } from "../format";
import type { Requests } from "../requests";
import { List } from "./list";
import type { Comparison, ListName, Status, Tab } from "./messages";

const HINT = "↑ ↓ rows · N P differences · ← → tabs · Enter selects or opens";
const DIFFERENT = ".kx-pair:not([data-status='same'], .kx-kernel-code *)";

/** The chosen row, as Python sees it. */
export interface Selection {
  kind?: ListName;
  index?: number;
  status?: Status;
  name?: string;
  lines?: number[];
}

export class DiffView {
  readonly el: HTMLElement;
  private readonly lists: List[];
  private readonly tabs: HTMLElement[];
  private readonly scroller = el("div", "kx-diff-scroller");
  private readonly heads: HTMLElement;
  private shown = 0;
  private selected: HTMLElement | undefined;
  private cursor: HTMLElement | undefined;

  constructor(
    { sides, stages, figures, times, findings, lists }: Comparison,
    requests: Requests,
    private readonly onSelect: (selection: Selection) => void,
  ) {
    this.lists = lists.map(({ name, rows }) => new List(name, requests, rows));
    this.tabs = lists.map((listing, at) => tab(listing, () => this.show(at)));
    const tabs = el("div", "kx-diff-tabs", ...this.tabs);
    tabs.role = "tablist";
    const heads = sides.map(([label, target]) => {
      const head = el("div", "kx-cell", el("b", "", label), el("span", "kx-dim", target));
      head.title = `${label}\n${target}`;
      return head;
    });
    this.heads = el("div", "kx-pair kx-diff-heads", ...heads);
    this.scroller.tabIndex = 0;
    this.scroller.onclick = ({ target }) => this.choose((target as Element).closest(".kx-stop"));
    this.el = frame(
      figures.length > 0 && el("div", "kx-diff-figures", ...figures.map(figure)),
      times.length > 0 && timesTable(times, sides),
      findings.length > 0 && el("div", "kx-diff-findings", ...findings.map(finding)),
      el(
        "div",
        "kx-diff-bar",
        tabs,
        button("↑", () => this.move(-1, DIFFERENT), "Previous difference"),
        button("↓", () => this.move(1, DIFFERENT), "Next difference"),
      ),
      this.scroller,
      el(
        "div",
        "kx-diff-footer",
        el("span", "", stages.length ? `Operations of ${stages.join(" and ")}` : ""),
        el("span", "", HINT),
      ),
    );
    this.el.classList.add("kx-diff");
    this.el.onkeydown = (event) => this.press(event);
    // Two targets have the same operations, so it opens on the first list with a difference.
    const asked = lists.findIndex(({ name }) => name === "stage");
    const news = lists.findIndex(({ counts }) => Object.keys(counts).length > 0);
    this.show(asked < 0 ? Math.max(0, news) : asked);
  }

  /** Show the model's selection, which Python can set too. */
  mark({ kind, index }: Selection): void {
    this.selected?.classList.remove("kx-chosen");
    const at = this.lists.findIndex(({ name }) => name === kind);
    this.selected = [...(this.lists[at]?.pairs ?? [])].find(([, p]) => p.index === index)?.[0];
    if (!this.selected) return;
    if (at !== this.shown) this.show(at);
    this.selected.classList.add("kx-chosen");
    scrollWithin(this.scroller, this.selected, this.heads.offsetHeight);
  }

  private show(at: number): void {
    const hadFocus = this.el.contains(document.activeElement);
    this.shown = at;
    this.cursor = undefined;
    for (const [n, each] of this.tabs.entries()) each.ariaSelected = `${n === at}`;
    this.scroller.replaceChildren(this.heads, this.lists[at].el);
    this.scroller.scrollTop = 0;
    if (hadFocus) this.tabs[at].focus({ preventScroll: true });
  }

  private choose(row: HTMLElement | null): void {
    const list = this.lists[this.shown];
    const pair = row && list.pairs.get(row);
    if (!row || !pair) return;
    this.cursor = row;
    const { index, status, sides, lines } = pair;
    const release = list.name === "kernel" ? row.ariaExpanded === "true" : row === this.selected;
    if (list.name === "kernel") list.toggleCode(row, index);
    const name = (sides[1] ?? sides[0])?.name;
    this.onSelect(release ? {} : { kind: list.name, index, status, name, lines });
  }

  private move(step: number, selector: string, toEnd = false): void {
    const rows = [...this.scroller.querySelectorAll<HTMLElement>(".kx-stop, .kx-listed")];
    if (step < 0 !== toEnd) rows.reverse();
    const from = rows.find((row) => row.matches(":focus")) ?? this.cursor;
    const start = toEnd || !from ? 0 : rows.indexOf(from) + 1;
    const next = rows.slice(start).find((row) => row.matches(selector));
    if (!next) return;
    this.cursor = next;
    next.tabIndex = -1;
    next.focus({ preventScroll: true });
    scrollWithin(this.scroller, next, this.heads.offsetHeight);
  }

  private press(event: KeyboardEvent): void {
    const target = event.target as HTMLElement;
    const turn = (by: number) => this.show((this.shown + by + this.tabs.length) % this.tabs.length);
    const open = target.matches(".kx-stop") ? () => target.click() : undefined;
    const action = {
      ArrowDown: () => this.move(1, "*"),
      ArrowUp: () => this.move(-1, "*"),
      End: () => this.move(1, "*", true),
      Home: () => this.move(-1, "*", true),
      n: () => this.move(1, DIFFERENT),
      p: () => this.move(-1, DIFFERENT),
      ArrowRight: () => turn(1),
      ArrowLeft: () => turn(-1),
      Escape: () => this.onSelect({}),
      Enter: open,
      " ": open,
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey || event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }
}

function tab({ title, counts }: Tab, onChoose: () => void): HTMLElement {
  const element = button(title, onChoose);
  element.role = "tab";
  const badges = Object.entries(counts).map(([status, n]) => {
    const badge = el("span", "kx-count", `${number(n)} ${status}`);
    badge.dataset.status = status;
    return badge;
  });
  element.append(...(badges.length ? badges : [el("span", "kx-count", "no difference")]));
  return element;
}

function figure([name, before, after, change]: Comparison["figures"][number]): HTMLElement {
  const note = el("div", "kx-change", signed(change));
  note.dataset.sign = change.charAt(0);
  const old = before !== after && el("span", "kx-dim", `${before} → `);
  return el("div", "", el("div", "kx-dim", name), el("div", "kx-amount", old, after), note);
}

function timesTable(times: Comparison["times"], sides: Comparison["sides"]): HTMLElement {
  const head = ["Time by kernel, the largest change first", sides[0][0], sides[1][0], "change"];
  const cells = times.flatMap(([name, before, after, change]) => [
    name,
    before,
    after,
    signed(change),
  ]);
  const cell = (text: string, kind: string) =>
    Object.assign(el("span", kind, text), { title: text });
  return el(
    "div",
    "kx-diff-times",
    ...head.map((text) => cell(text, "kx-dim")),
    ...cells.map((text) => cell(text, "")),
  );
}

const signed = (change: string) => change.replace(/-(?=\d)/g, "−") || "no change";

function finding({ kind, message }: Comparison["findings"][number]): HTMLElement {
  const element = el("div", "", el("b", "", kind.replace("_", " ")), ...prose(message));
  element.dataset.kind = kind;
  return element;
}
