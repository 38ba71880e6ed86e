// A layout's charts, findings and legend.

import { button, el, prose } from "../dom";
import type { Bar, Chart, Problem, State, Table } from "./messages";

export const WORDS: Record<State, string> = {
  padding: "padding",
  zero: "zero",
  duplicate: "duplicate",
  unsorted: "out of order",
  out_of_range: "out of range",
  invalid: "broken pointer",
};

export function legend(): HTMLElement[] {
  const states: State[] = ["padding", "zero", "duplicate", "unsorted", "out_of_range"];
  return states.map((state) => el("span", "kx-key", el("i", `kx-is-${state}`), WORDS[state]));
}

function cell([, length, text]: Bar, className: string): HTMLElement {
  const bar = length !== null && el("i", length > 1 ? "kx-off" : "");
  if (bar) bar.style.setProperty("--kx-length", `${100 * length}%`);
  return el("span", className, bar, text);
}

/** The measured times. A cell's label is its role: "best", "skipped" or none. */
export function table([title, head, rows, notes]: Table): HTMLElement {
  return el(
    "div",
    "kx-chart kx-format-times",
    el("b", "", title),
    ...head.map((name) => el("span", "kx-dim", name)),
    ...rows.flat().map((bar) => cell(bar, bar[0] && `kx-format-${bar[0]}`)),
    ...notes.map((note) => el("p", "", note)),
  );
}

export function chart([title, bars]: Chart): HTMLElement {
  const rows = bars.flatMap((bar) => [el("span", "kx-dim", bar[0]), cell(bar, "")]);
  return el("div", "kx-chart", el("b", "", title), ...rows);
}

export function finding([kind, message, slot]: Problem, show: (slot: number) => void): HTMLElement {
  const title = el("b", "", kind === "two_four" ? "2:4" : kind.replaceAll("_", " "));
  const text = el("span", "", title, " ", ...prose(message));
  const note = el("div", "kx-finding", text, slot !== null && button("Show", () => show(slot)));
  note.dataset.kind = kind;
  return note;
}
