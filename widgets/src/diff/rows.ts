// Draws one row of a comparison, with what came before on the left.

import { code, el } from "../dom";
import { operation } from "../format";
import type { CodePair, Item, Pair, Status } from "./messages";

const MARKS = { same: "", added: "+", removed: "−", changed: "~" };

function row(className: string, status: Status, cells: (HTMLElement | null)[]): HTMLElement {
  const element = el("div", `kx-pair ${className}`, ...cells.map((c) => c ?? el("div", "kx-void")));
  element.dataset.status = status;
  return element;
}

export function pairRow({ status, sides, differences }: Pair): HTMLElement {
  const cell = (item: Item, side: number) => {
    const result = differences.find(([name]) => name === "result");
    // The note already shows a changed result, and a tag shows a changed language.
    const others = differences.filter(([name]) => name !== "result" && name !== "language");
    const tags = (item.tags ?? []).map((tag) => el("span", "kx-label", tag));
    const element = el(
      "div",
      "kx-cell",
      el("span", "kx-sign", MARKS[status]),
      el(
        "div",
        "kx-item",
        el("span", "kx-named", el("b", "", operation(item.name)), ...tags),
        el(result ? "mark" : "span", "kx-note", item.note),
        ...others.map(([name, ...values]) =>
          el("span", "kx-setting", `${name} `, el("mark", "", values[side])),
        ),
      ),
    );
    element.title = `${item.name}  ${item.note}`;
    return element;
  };
  return row(
    "kx-stop",
    status,
    sides.map((item, side) => item && cell(item, side)),
  );
}

/** The source lines above a run of operations. `shown` holds each side's last, and is updated. */
export function sourceRow(sides: Pair["sides"], shown: Item[]): HTMLElement | null {
  const cells = sides.map((item, side) => {
    if (!item?.source) return null;
    const [where, text, spans] = item.source;
    if (!(where || item.path) || (shown[side] && continues(shown[side], item))) return null;
    // One line can call a whole model, and then only the path tells the rows apart.
    const isNew = !item.path || where !== shown[side]?.source?.[0];
    shown[side] = item;
    const line = isNew && el("div", "", el("span", "kx-where", where), code(text, spans));
    const element = el("div", "kx-cell", line, el("span", "kx-path", item.path));
    element.title = `${text}\n${item.path}`.trim();
    return element;
  });
  if (!cells.some(Boolean)) return null;
  return row(
    "kx-written",
    "same",
    cells.map((cell) => cell ?? el("div")),
  );
}

/** A library's function that a line calls is part of that line. */
function continues(last: Item, item: Item): boolean {
  const [a, b] = [`${last.path} / `, `${item.path} / `];
  return last.source?.[0] === item.source?.[0] && (a.startsWith(b) || b.startsWith(a));
}

export function codeRow({ status, code: lines }: CodePair): HTMLElement {
  const cells = lines.map((line) => {
    if (!line) return null;
    const [number, text, spans, edits] = line;
    const sign = el("span", "kx-sign", MARKS[status]);
    // Generated C++ is indented deeply, and each side has only half of the width.
    const content = code(text, spans);
    const indent = text.length - text.trimStart().length;
    content.style.textIndent = `${-indent - 2}ch`;
    content.style.paddingLeft = `${Math.min(indent / 4, 8) + 2}ch`;
    for (const [start, stop] of edits) mark(content, start, stop);
    return el("div", "kx-cell", el("span", "kx-where", `${number}`), sign, content);
  });
  return row("kx-listed", status, cells);
}

function mark(content: HTMLElement, start: number, stop: number): void {
  const walker = document.createTreeWalker(content, NodeFilter.SHOW_TEXT);
  const texts: Text[] = [];
  while (walker.nextNode()) texts.push(walker.currentNode as Text);
  let at = 0;
  for (const text of texts) {
    const [from, to] = [Math.max(start - at, 0), Math.min(stop - at, text.length)];
    at += text.length;
    if (from >= to) continue;
    const range = new Range();
    range.setStart(text, from);
    range.setEnd(text, to);
    range.surroundContents(el("mark"));
  }
}
