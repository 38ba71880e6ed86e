// Draws one row of a comparison, with what came before on the left.

import { code, el } from "../dom";
import { operation } from "../format";
import { type CodePair, type Item, MARKS, type Pair, type Status } from "./wire";

function row(className: string, status: Status, cells: (HTMLElement | null)[]): HTMLElement {
  const element = el("div", `kx-pair ${className}`, ...cells.map((c) => c ?? el("div", "kx-void")));
  element.dataset.status = status;
  return element;
}

export function pairRow({ status, sides, differences }: Pair): HTMLElement {
  const cell = (item: Item, side: number) => {
    const result = differences.find(([name]) => name === "result");
    const others = differences.filter((each) => each !== result);
    const element = el(
      "div",
      "kx-cell",
      el("span", "kx-sign", MARKS[status]),
      el(
        "div",
        "kx-item",
        el("b", "", operation(item.name)),
        ...(item.tags ?? []).map((tag) => el("span", "kx-label", tag)),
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
export function sourceRow({ sides }: Pair, shown: string[]): HTMLElement | null {
  const cells = sides.map((item, side) => {
    if (!item?.source) return null;
    const [where, text, spans] = item.source;
    const key = `${where} ${item.path}`;
    if (key === shown[side] || key === " ") return null;
    shown[side] = key;
    const path = el("span", "kx-path", item.path);
    const element = el("div", "kx-cell", el("span", "kx-where", where), code(text, spans), path);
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

export function codeRow({ status, code: lines }: CodePair): HTMLElement {
  const cells = lines.map((line) => {
    if (!line) return null;
    const [number, text, spans] = line;
    const sign = el("span", "kx-sign", MARKS[status]);
    // Generated C++ is indented deeply, and each side has only half of the width.
    const content = code(text, spans);
    const indent = text.length - text.trimStart().length;
    content.style.textIndent = `${-indent * 0.5 - 2}ch`;
    return el("div", "kx-cell", el("span", "kx-where", `${number}`), sign, content);
  });
  return row("kx-listed", status, cells);
}
