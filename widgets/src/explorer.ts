// The explorer's frame: the source, a column for each target, and a status line below.

import { Column, type Frame } from "./column";
import { button, el, frame } from "./dom";
import { duration, percent } from "./format";
import { LayoutView } from "./layout/view";
import type { Ask, Layout } from "./layout/wire";
import { Links, type Selection } from "./links";
import { OpPanel } from "./op/panel";
import type { Context } from "./pane";
import type { Requests } from "./requests";
import { SourcePane } from "./source";
import type { View } from "./target";
import type { Target, Trace } from "./wire";

const HINT = "Hover to follow a line, click to pin it";
const TALLEST = 620; // pixels of a column, until the user drags the corner
const ROOMY = 560; // columns that would be narrower than this beside the source go below it

export class Explorer implements Frame {
  readonly el: HTMLElement;
  readonly targets: Map<string, Target>;
  private readonly context: Context;
  private readonly source: SourcePane;
  private columns: Column[] = [];
  private readonly row = el("div", "kx-columns");
  private readonly side: HTMLElement;
  private readonly body: HTMLElement;
  private readonly details = el("div", "kx-details");
  private readonly status = el("span", "kx-status");
  private readonly observer = new ResizeObserver(() => requestAnimationFrame(() => this.refresh()));
  private readonly longest: number;
  private layout?: LayoutView;
  private page?: OpPanel;
  private tallest = 0;
  private fitted = "";

  constructor(
    readonly trace: Trace,
    requests: Requests,
  ) {
    const links = new Links(trace);
    this.context = {
      links,
      requests,
      hideBoilerplate: true,
      refresh: () => this.refresh(),
      openLayout: (label) => this.openLayout(label),
    };
    this.targets = new Map(trace.columns.map((target) => [target.name, target]));
    this.source = new SourcePane(trace, links);

    this.side = el("div", "kx-side", this.source.el, this.details);
    this.longest = Math.max(...trace.sources.flatMap((s) => s.lines.map(([, t]) => t.length))) + 9;
    if (links.seconds) this.longest += 6; // for the badges
    const least = trace.columns.some((target) => target.findings.length) ? 34 : 22;
    this.side.style.setProperty("--kx-width", `clamp(${least}%, ${this.longest}ch, 42%)`);
    this.body = el("div", "kx-body", this.side, splitter(this.side), this.row);
    const lost = percent((trace.columns[0]?.times?.unattributed ?? 0) / links.seconds);
    const hint = links.seconds
      ? `Shares of ${duration(links.seconds)}; ${lost} is in no kernel`
      : HINT;
    const news = el("div", "kx-news", this.status, this.pinControls(), el("span", "kx-hint", hint));
    const footer = el("div", "kx-footer", news, this.boilerplateSwitch());
    this.el = frame(this.body, footer);
    this.el.onkeydown = (event) => {
      if (event.key === "Escape") links.pin(null);
    };

    links.onHover = () => this.paint();
    links.onPin = (clicked) => this.pinned(clicked);
    requests.onFindings = (name, findings) => {
      const target = this.targets.get(name);
      if (target) target.findings = findings;
      this.retargeted();
    };
    for (const target of trace.columns) this.add(target.name, { tab: target.opens_on });
    this.observer.observe(this.source.content);
    this.observer.observe(this.row);
  }

  dispose(): void {
    this.observer.disconnect();
    this.layout?.dispose();
    this.page?.dispose();
    for (const { deck } of this.columns) deck.dispose();
  }

  add(target: string, view: View): void {
    const column = new Column(this.context, this, target, view);
    this.columns.push(column);
    this.row.append(column.el);
    this.retargeted();
    if (this.context.links.pinned) column.deck.reveal();
  }

  close(column: Column): void {
    this.columns = this.columns.filter((other) => other !== column);
    column.deck.dispose();
    column.el.remove();
    this.el.focus({ preventScroll: true });
    this.retargeted();
  }

  retargeted(): void {
    this.source.showFindings(this.columns.flatMap(({ name }) => this.targets.get(name) ?? []));
    this.refresh();
  }

  /** A sparse input's pattern and storage, below the explorer. */
  private async openLayout(label: string): Promise<void> {
    const ask: Ask = (...want) => this.context.requests.get(["layout", label, ...want]);
    const close = () => {
      this.layout?.dispose();
      this.layout?.el.remove();
    };
    this.status.replaceChildren(`Reading ${label}`);
    try {
      const layout = await ask<Layout>();
      close();
      this.layout = new LayoutView(layout, ask, button("×", close, "Close this layout"));
      this.el.append(this.layout.el);
      this.refresh();
    } catch (error) {
      this.status.replaceChildren((error as Error).message);
    }
  }

  /** Opens the page of a pinned node's operator, below the explorer. */
  private pageButton({ operator, origins }: Selection): HTMLElement | null {
    if (!operator) return null;
    const open = () => {
      if (!this.page) this.page = new OpPanel(this.context.requests, true);
      this.el.append(this.page.el);
      this.page.open(["node", operator.op, operator.stage, ...origins]);
      this.page.el.scrollIntoView({ block: "nearest" });
    };
    const element = button("Operator page", open);
    element.className = "kx-to-page";
    return element;
  }

  private pinControls(): HTMLElement {
    const step = (by: 1 | -1) => () => {
      for (const { deck } of this.columns) deck.reveal(by);
    };
    return el(
      "span",
      "kx-pin-controls",
      button("↑", step(-1), "Previous match"),
      button("↓", step(1), "Next match"),
      button("Clear", () => this.context.links.pin(null)),
    );
  }

  private boilerplateSwitch(): HTMLElement {
    const box = Object.assign(el("input"), { type: "checkbox", role: "switch" });
    box.checked = this.context.hideBoilerplate;
    box.onchange = () => {
      this.context.hideBoilerplate = box.checked;
      this.refresh();
    };
    return el("label", "kx-boilerplate", box, "Hide boilerplate");
  }

  private pinned(clicked: HTMLElement | null): void {
    const { pinned } = this.context.links;
    this.el.classList.toggle("kx-has-pin", pinned !== null);
    const details = pinned?.details?.();
    if (pinned) details?.prepend(this.pageButton(pinned) ?? "");
    this.details.replaceChildren(...(details ? [details] : []));
    // The pane that was clicked stays still under the pointer; the others scroll.
    const panes = [this.source, ...this.columns.map(({ deck }) => deck)];
    const others = panes.filter((pane) => pinned && !pane.el.contains(clicked));
    this.refresh();
    for (const pane of others) pane.reveal();
  }

  private paint(): void {
    this.source.paint();
    for (const { deck } of this.columns) deck.paint();
  }

  private refresh(): void {
    this.paint();
    this.fit();
    const { pinned } = this.context.links;
    const several = this.columns.length > 1;
    const status = this.columns
      .flatMap(({ name, deck }) =>
        deck.status() ? `${several ? `${name}: ` : ""}${deck.status()}` : [],
      )
      .join(" · ");
    this.status.replaceChildren(
      ...(pinned ? [el("b", "", pinned.label), status && ` → ${status}`] : [status]),
    );
  }

  /** Grows to fit but never shrinks, so that changing tabs doesn't make the notebook jump. */
  private fit(): void {
    const [width, n] = [this.el.clientWidth, this.columns.length];
    const stacked = n > 1 && width - Math.min(this.longest * 8, width * 0.42) < n * ROOMY;
    this.el.classList.toggle("kx-several", n > 1);
    this.el.classList.toggle("kx-stacked", stacked);
    if (this.body.style.height !== this.fitted) return; // dragged
    const side = stacked ? 0 : this.source.content.offsetHeight + this.details.scrollHeight;
    const wanted = Math.max(this.tallest, 120, side, ...this.columns.map((c) => c.height()));
    this.tallest = Math.min(TALLEST, Math.ceil(wanted));
    this.fitted = `${this.tallest + (stacked ? this.side.offsetHeight : 0)}px`;
    this.body.style.height = this.fitted;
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
    const { left, top } = side.getBoundingClientRect();
    if (side.closest(".kx-stacked")) {
      side.style.setProperty("--kx-height", `${Math.max(32, event.clientY - top)}px`);
    } else side.style.setProperty("--kx-width", `clamp(10%, ${event.clientX - left}px, 80%)`);
  };
  return handle;
}
