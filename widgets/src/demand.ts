// A pane that waits for Python to compute it. It shows progress, then its content or an error.

import { button, el } from "./dom";
import { type Context, Deck, notice, type Pane } from "./pane";
import type { Path } from "./requests";

export function onDemand<T>(
  context: Context,
  ready: T | null,
  path: Path,
  create: (content: T) => Pane,
): Pane {
  if (ready !== null) return create(ready);
  const deck = new Deck(context);
  let attempts = 0;

  async function attempt(): Promise<void> {
    const key = ++attempts;
    const step = el("span", "", "Asking the kernel");
    const elapsed = el("span", "kx-dim");
    const started = performance.now();
    const ticker = setInterval(() => {
      elapsed.textContent = `${Math.round((performance.now() - started) / 1000)} s`;
    }, 1000);
    const { answer, stop } = context.requests.ask<T>(path, (text) => {
      step.textContent = text;
    });
    const line = el("p", "kx-progress", el("span", "kx-spinner"), step, elapsed);
    line.role = "status";
    const waiting = el("div", "kx-notice", line, button("Stop", stop));
    deck.show(`waiting ${key}`, () => ({ el: waiting, height: () => 140 }));
    try {
      const content = await answer;
      deck.show("ready", () => create(content));
    } catch (error) {
      const message = error instanceof Error ? error.message : `${error}`;
      deck.show(`failed ${key}`, () => notice(message, button("Try again", attempt)));
    } finally {
      clearInterval(ticker);
    }
  }

  attempt();
  return deck;
}
