// One event's values: tables of before and after, a map of the whole Ref, and a kernel's blocks.

import { el } from "../dom";
import { clamp, number } from "../format";
import type { Bins, Block, Frame, Lane } from "./messages";

const MAP = 132; // pixels along the longer side
const BLOCK = 44;

export function tables(frame: Frame, lane: Lane): HTMLElement {
  const element = el("div", "kx-tables", ...sides(frame, lane));
  const lengths = frame.values.flat(2).map(([brief]) => brief.length);
  const badge = frame.counts.flat().some((count) => count > 1) ? 2.5 : 0;
  element.style.setProperty("--kx-cell", `${Math.max(4, ...lengths) + badge}ch`);
  return element;
}

function sides(frame: Frame, lane: Lane): HTMLElement[] {
  const titles = frame.values.length > 1 ? ["before", "after"] : ["value"];
  const [rank, { rows, columns }] = [lane.shape.length, frame];
  const skips = (list: number[], i: number) => (i && list[i] > list[i - 1] + 1 ? "kx-skip" : "");
  const head = (title: string) => {
    const numbers = columns.map((n, i) => el("th", skips(columns, i), rank ? `${n}` : ""));
    return el("tr", "", el("th", "kx-moment", title), ...numbers);
  };
  const row = (side: number, r: number) => {
    const cells = frame.values[side][r].map(([brief, full], c) => {
      const count = frame.counts[r][c];
      const cell = el("td", skips(columns, c), brief);
      cell.classList.toggle("kx-touched", count > 0);
      if (count > 1 && side === titles.length - 1) cell.dataset.count = `×${number(count)}`;
      const index = [frame.labels[r], rank && `${columns[c]}`].filter(Boolean).join(", ");
      cell.title = `${lane.name}[${index || "..."}] = ${full}`;
      return cell;
    });
    const label = rank > 1 ? el("th", "", frame.labels[r]) : el("th", "kx-moment", titles[side]);
    const element = el("tr", skips(rows, r) && "kx-skip-row", label, ...cells);
    element.dataset.side = titles[side];
    return element;
  };
  if (rank < 2) return [el("table", "", rank > 0 && head(""), ...titles.map((_, i) => row(i, 0)))];
  return titles.map((title, i) => el("table", "", head(title), ...rows.map((_, r) => row(i, r))));
}

/** Draws a whole Ref by magnitude, with touched bins in colour and the tables' window outlined. */
export function map(
  frame: Frame,
  bins: Bins,
  colour: string,
  move: (corner: number[]) => void,
): HTMLElement {
  const [height, width] = frame.size;
  const outline = el("div", "kx-outline");
  const span = (list: number[]) => [list[0], (list.at(-1) ?? 0) + 1];
  place(outline, [span(frame.rows), span(frame.columns)], frame.size);
  const isWhole = [frame.rows, frame.columns].every(
    (list) => list[0] + list.length === span(list)[1],
  );
  const element = el("div", "kx-map", picture(bins, colour), isWhole && outline);
  if (height > 1) fit(element, frame.size, MAP);
  else element.classList.add("kx-strip");
  element.title = "The whole Ref, shaded by magnitude. Click to see other values.";
  element.onclick = ({ clientX, clientY }) => {
    const box = element.getBoundingClientRect();
    const row = ((clientY - box.top) / box.height) * height - frame.rows.length / 2;
    const column = ((clientX - box.left) / box.width) * width - frame.columns.length / 2;
    move([row, column].map((at) => Math.max(0, Math.round(at))));
  };
  return element;
}

/** Where a grid step's block lies in its array's last two axes. */
export function block(lane: Lane, extent: Block, current: boolean): HTMLElement {
  const size = [1, 1, ...lane.shape].slice(-2);
  const part = el("div");
  place(part, [[0, 1], [0, 1], ...extent].slice(-2), size);
  const array = el("div", "kx-array", part);
  fit(array, size, BLOCK);
  const index = `[${extent.map((axis) => axis.join(":")).join(", ") || "..."}]`;
  const words = el("div", "", el("b", "", lane.name), el("div", "kx-dim", index));
  return el("div", current ? "kx-block kx-current" : "kx-block", array, words);
}

function fit(element: HTMLElement, [height, width]: number[], side: number): void {
  const scaled = (n: number) =>
    `${Math.round(side * Math.max(n / Math.max(height, width), 0.25))}px`;
  Object.assign(element.style, { height: scaled(height), width: scaled(width) });
}

function place(element: HTMLElement, spans: number[][], size: number[]): void {
  const [[top, bottom], [left, right]] = spans.map((span, axis) =>
    span.map((at) => clamp((100 * at) / size[axis], 0, 100)),
  );
  element.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
}

/** Grey serves both themes. A value that isn't finite, as in unwritten memory, is left clear. */
function picture({ bins, levels, touched }: Bins, colour: string): HTMLElement {
  const [height, width] = bins;
  const canvas = Object.assign(el("canvas"), { height, width });
  const image = new ImageData(width, height);
  const tint = [1, 3, 5].map((at) => Number.parseInt(colour.slice(at, at + 2), 16));
  for (let at = 0; at < levels.length; at++) {
    const grey = [128, 128, 128, levels[at] === "?" ? 0 : 40 + 11 * Number(levels[at])];
    image.data.set(touched[at] === "1" ? [...tint, 255] : grey, 4 * at);
  }
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}
