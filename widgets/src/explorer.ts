// The explorer's frame: tabs above, the source beside the chosen pane, a status line below.

import { onDemand } from "./demand";
import { button, el, Tabs } from "./dom";
import { KernelsPane } from "./kernels";
import { Links } from "./links";
import { type Context, Deck, notice, type Pane } from "./pane";
import type { Requests } from "./requests";
import { SourcePane } from "./source";
import { StagePane } from "./stage";
import type { Trace } from "./wire";

const HINT = "Hover to follow a line, click to pin it";
const TALLEST = 600; // pixels, until the user drags the corner

export class Explorer {
  readonly el: HTMLElement;
  private readonly context: Context;
  private readonly source: SourcePane;
  private readonly deck: Deck;
  private readonly tabs: Tabs;
  private readonly body: HTMLElement;
  private readonly tools = el("div", "kx-tools");
  private readonly details = el("div", "kx-details");
  private readonly status = el("span", "kx-status");
  private readonly observer = new ResizeObserver(() => this.refresh());
  private fitted = 0;

  constructor(
    private readonly trace: Trace,
    requests: Requests,
  ) {
    const links = new Links(trace);
    this.context = { links, requests, refresh: () => this.refresh() };
    this.source = new SourcePane(trace, links);
    this.deck = new Deck(this.context);
    const names = [...Object.keys(trace.stages), "kernels"];
    this.tabs = new Tabs("kx-tabs", names, (name) => this.choose(name));

    const side = el("div", "kx-side", this.source.el, this.details);
    const longest = Math.max(...trace.sources.flatMap((s) => s.lines.map(([, t]) => t.length)));
    side.style.width = `clamp(${trace.findings.length ? 34 : 22}%, ${longest + 9}ch, 42%)`;
    this.body = el("div", "kx-body", side, splitter(side), this.deck.el);
    const title = el("span", "kx-title", el("b", "", trace.framework), ` for ${trace.target}`);
    this.el = el(
      "div",
      "kx-explorer",
      el("div", "kx-header", title, this.tabs.el, this.tools),
      this.body,
      el("div", "kx-footer", this.status, this.pinControls(), el("span", "kx-hint", HINT)),
    );
    this.el.tabIndex = 0;
    this.el.dataset.lmSuppressShortcuts = "true";
    // The notebook's shortcuts match `:focus` itself, before any ancestor can suppress them.
    this.el.addEventListener("focusin", ({ target }) => {
      (target as HTMLElement).dataset.lmSuppressShortcuts = "true";
    });
    this.el.onkeydown = (event) => {
      if (event.key === "Escape") links.pin(null);
    };

    links.onHover = () => this.paint();
    links.onPin = (clicked) => this.pinned(clicked);
    requests.onFindings = (findings) => this.source.showFindings(findings);
    this.choose(trace.opens_on);
    this.observer.observe(this.source.content);
  }

  dispose(): void {
    this.observer.disconnect();
    this.deck.dispose();
  }

  private choose(name: string): void {
    this.tabs.mark(name);
    this.deck.show(name, () => this.pane(name));
  }

  private pane(name: string): Pane {
    const { context, trace } = this;
    if (name !== "kernels") {
      return onDemand(context, trace.stages[name], ["stages", name], (stage) => {
        return new StagePane(context, stage);
      });
    }
    return onDemand(context, trace.kernels, ["kernels"], (kernels) =>
      kernels.length
        ? new KernelsPane(context, kernels)
        : notice("No kernels: the compiler found nothing left to compute."),
    );
  }

  private pinControls(): HTMLElement {
    return el(
      "span",
      "kx-pin-controls",
      button("↑", () => this.deck.reveal(-1), "Previous match"),
      button("↓", () => this.deck.reveal(1), "Next match"),
      button("Clear", () => this.context.links.pin(null)),
    );
  }

  private pinned(clicked: HTMLElement | null): void {
    const { pinned } = this.context.links;
    this.el.classList.toggle("kx-has-pin", pinned !== null);
    this.details.replaceChildren(...(pinned?.details ? [pinned.details()] : []));
    this.refresh();
    // The pane that was clicked stays still under the pointer; the other one scrolls.
    if (pinned) (this.source.el.contains(clicked) ? this.deck : this.source).reveal();
  }

  private paint(): void {
    this.source.paint();
    this.deck.paint();
  }

  private refresh(): void {
    this.fit();
    const tools = this.deck.tools();
    const shown = this.tools.children;
    if (tools.length !== shown.length || tools.some((tool, i) => tool !== shown[i])) {
      const focused = document.activeElement as HTMLElement | null;
      this.tools.replaceChildren(...tools);
      if (this.tools.contains(focused)) focused?.focus({ preventScroll: true });
    }
    const { pinned } = this.context.links;
    const status = this.deck.status();
    this.status.replaceChildren(
      ...(pinned ? [el("b", "", pinned.label), status && ` → ${status}`] : [status]),
    );
    this.paint();
  }

  /** Grows to fit but never shrinks, so that changing tabs doesn't make the notebook jump. */
  private fit(): void {
    if (this.body.style.height !== (this.fitted ? `${this.fitted}px` : "")) return; // dragged
    const side = this.source.content.offsetHeight + this.details.scrollHeight;
    const wanted = Math.ceil(Math.max(this.fitted, 120, side, this.deck.height()));
    this.fitted = Math.min(TALLEST, wanted);
    this.body.style.height = `${this.fitted}px`;
  }
}

function splitter(side: HTMLElement): HTMLElement {
  const handle = el("div", "kx-splitter");
  handle.onpointerdown = (event) => {
    event.preventDefault();
    handle.setPointerCapture(event.pointerId);
  };
  handle.onpointermove = (event) => {
    if (!handle.hasPointerCapture(event.pointerId)) return;
    side.style.width = `clamp(10%, ${event.clientX - side.getBoundingClientRect().left}px, 80%)`;
  };
  return handle;
}
