// The modules tab: the model as a tree. Choosing a module narrows the graph and the kernels to it.

import { button, el } from "./dom";
import type { ModuleRow, Modules } from "./messages";
import type { Context, Pane } from "./pane";

const ROW = 22; // pixels
const AT_FIRST = 24; // rows, as far as whole levels of the tree allow

const HELP: Record<string, string> = {
  estimated: "Its kernels' estimated time, with its backward pass",
  measured: "Its share of the measured time. A fused kernel's is shared by its operations' work",
  launches: "A fused kernel counts in the module that most of its code comes from",
  bytes: "What its kernels read and write",
  memory: "Its weights and results that are in memory at the estimated peak",
};

/** `open` goes to another tab of the same target. */
export function modulesPane(
  { links, refresh }: Context,
  { headings, rows }: Modules,
  open: (what: "kernels" | "graph") => void,
): Pane {
  const parents: number[] = [];
  const last: number[] = [];
  rows.forEach(({ depth }, at) => {
    parents[at] = last[depth - 1] ?? -1;
    last[depth] = at;
  });
  const hasChildren = (at: number) => parents[at + 1] === at;
  let depth = 0;
  const upTo = (most: number) => rows.filter((row) => row.depth <= most).length;
  while (upTo(depth + 1) > upTo(depth) && upTo(depth + 1) <= Math.max(AT_FIRST, upTo(1))) depth++;
  const opened = new Set(rows.flatMap((row, at) => (row.depth < depth ? at : [])));
  const isShown = (at: number): boolean =>
    parents[at] < 0 || (opened.has(parents[at]) && isShown(parents[at]));
  const labelOf = (at: number): string =>
    (parents[at] < 0 ? rows[at].name : `${labelOf(parents[at])}.${rows[at].name}`).replace(
      ".[",
      "[",
    );
  const totals = headings.map((_, n) =>
    rows.reduce((sum, row) => sum + (row.depth ? 0 : row.figures[n][1]), 0),
  );

  const head = el(
    "div",
    "kx-module kx-module-head",
    el("span", "", "module"),
    ...headings.map((name) => Object.assign(el("span", "", name), { title: HELP[name] ?? "" })),
  );
  const table = el("div", "kx-modules");
  table.role = "tree";
  table.tabIndex = 0;
  table.style.setProperty("--kx-figures", `${headings.length}`);
  let shown: number[] = [];
  let cursor = -1;

  const choose = (at: number) => {
    cursor = at;
    const isIdle = rows[at].name === "between kernels" && !rows[at].paths.length;
    if (isIdle || links.scope?.label === labelOf(at)) links.widen();
    else links.narrow(labelOf(at), rows[at].paths);
    draw();
  };
  const fold = (at: number) => {
    if (!opened.delete(at)) opened.add(at);
    draw();
    refresh();
  };
  const quiet = (label: string, act: () => void, title: string) => {
    const element = button(label, () => {}, title);
    element.onclick = (event) => {
      event.stopPropagation();
      act();
    };
    return element;
  };
  const line = ({ depth, name, kind, repeats, figures }: ModuleRow, at: number) => {
    const isChosen = links.scope?.label === labelOf(at);
    const twist = hasChildren(at)
      ? quiet(opened.has(at) ? "▾" : "▸", () => fold(at), "Open or fold")
      : el("span");
    twist.className = "kx-twist";
    twist.tabIndex = -1;
    const title = el(
      "span",
      "kx-module-name",
      twist,
      el("code", "", name),
      repeats > 1 && el("span", "kx-tag", `×${repeats}`),
      el("span", "kx-dim", kind),
      isChosen && quiet("kernels", () => open("kernels"), "Show its kernels"),
      isChosen && quiet("graph", () => open("graph"), "Show its graph"),
    );
    title.style.paddingLeft = `${depth * 12}px`;
    title.title = `${labelOf(at)} ${kind}`;
    const cells = figures.map(([text, amount], n) => {
      const cell = el("span", n ? "" : "kx-module-first", text);
      cell.style.setProperty("--kx-share", `${(100 * amount) / (totals[n] || 1)}%`);
      return cell;
    });
    const element = el("div", "kx-module", title, ...cells);
    element.role = "treeitem";
    element.ariaSelected = `${isChosen}`;
    if (hasChildren(at)) element.ariaExpanded = `${opened.has(at)}`;
    element.onclick = () => choose(at);
    return element;
  };
  let drawn = links.scope;
  function draw(): void {
    drawn = links.scope;
    shown = [...rows.keys()].filter(isShown);
    table.replaceChildren(head, ...shown.map((at) => line(rows[at], at)));
  }
  table.onkeydown = (event) => {
    const by = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const next = by && shown[Math.max(0, shown.indexOf(cursor) + by)];
    if (next !== undefined && next !== cursor) choose(next);
    else if (event.key === (opened.has(cursor) ? "ArrowLeft" : "ArrowRight")) fold(cursor);
    else if (!by) return;
    event.preventDefault();
  };
  draw();
  return {
    el: table,
    height: () => (shown.length + 1) * ROW + 8,
    paint: () => drawn !== links.scope && draw(),
    status: () => "Click a module to see only its kernels and its graph",
  };
}
