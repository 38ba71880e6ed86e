// The explorer's last line: what is shown or pinned, and the controls that hold for every pane.

import { button, el } from "./dom";
import { duration, percent } from "./format";
import type { Context } from "./pane";

const KEYS = [
  ["/", "search"],
  ["f", "full screen"],
  ["Tab", "next pane"],
  ["← ↑ → ↓", "move"],
  ["Enter", "pin or open"],
  ["Backspace", "fold"],
  ["p  u", "producer, user"],
  ["[  ]", "another layer"],
  ["+ − 0", "zoom"],
  ["Shift ← ↑ → ↓", "pan"],
  ["Esc", "release, and back to the notebook"],
];

export class Footer {
  readonly status = el("span", "kx-status");
  private readonly keys = el(
    "div",
    "kx-keys",
    ...KEYS.map(([key, does]) => el("span", "", el("kbd", "", key), does)),
  );
  readonly el: HTMLElement;

  /** `step` goes to the previous or next match of the pin. */
  constructor(context: Context, step: (by: 1 | -1) => void) {
    const { links } = context;
    const lost = percent((links.trace.columns[0]?.times?.unattributed ?? 0) / links.seconds);
    const hint = links.seconds
      ? `Shares of ${duration(links.seconds)}; ${lost} is in no kernel`
      : "Hover to follow a line, click to pin it";
    const pins = el(
      "span",
      "kx-pin-controls",
      button("↑", () => step(-1), "Previous match"),
      button("↓", () => step(1), "Next match"),
      button("Clear", () => links.pin(null)),
    );
    const box = Object.assign(el("input"), { type: "checkbox", role: "switch" });
    box.checked = context.hideBoilerplate;
    box.onchange = () => {
      context.hideBoilerplate = box.checked;
      context.refresh();
    };
    this.keys.hidden = true;
    const line = el(
      "div",
      "kx-footer",
      el("div", "kx-news", this.status, pins, el("span", "kx-hint", hint)),
      el("label", "kx-boilerplate", box, "Hide boilerplate"),
      el(
        "span",
        "kx-tools",
        button("Keys", () => this.toggleKeys()),
        button("Full screen", () => this.toggleFullScreen()),
      ),
    );
    this.el = el("div", "", line, this.keys);
  }

  toggleKeys(): void {
    this.keys.hidden = !this.keys.hidden;
  }

  async toggleFullScreen(): Promise<void> {
    const explorer = this.el.parentElement as HTMLElement;
    try {
      await (explorer.matches(":fullscreen")
        ? document.exitFullscreen()
        : explorer.requestFullscreen());
    } catch (error) {
      this.status.replaceChildren(`This page doesn't allow full screen: ${error}`);
    }
  }
}
