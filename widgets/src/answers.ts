// What the explorer opens with: a line for each target, with its launches, time and memory.

import { button, el } from "./dom";
import type { Estimate, Target } from "./messages";

export function answerRows(targets: Target[], explain: (name: string) => void): HTMLElement[] {
  return targets.flatMap(({ name, is_pending, outlook: { estimate } }) => {
    if (is_pending) {
      const words = el("span", "kx-progress", el("span", "kx-spinner"), "Generating kernels");
      return [el("div", "kx-answer", el("b", "", name), words)];
    }
    if (!estimate) return [];
    const more = button("estimated: details", () => explain(name), `Open the estimate for ${name}`);
    more.className = "kx-follow";
    const [time, rest] = estimate.time.split(/(?= \()/);
    const row = el(
      "div",
      "kx-answer",
      el("b", "", name),
      el("span", "kx-answer-launches", estimate.launches),
      el("span", "", el("b", "", time), rest),
      memory(estimate),
      more,
    );
    return [row];
  });
}

function memory({ memory: words, filled, verdict }: Estimate): HTMLElement {
  const gauge = filled !== null && el("span", "kx-gauge");
  if (gauge) gauge.style.setProperty("--kx-share", `${Math.min(1, filled) * 100}%`);
  const cell = el("span", "kx-answer-memory", gauge, words);
  cell.dataset.verdict = verdict;
  return cell;
}
