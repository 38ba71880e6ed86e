// The explorer's frame: the source, a column for each target, and a status line below.

import { answerRows } from "./answers";
import { Column, type Frame } from "./column";
import { button, el, frame } from "./dom";
import { Footer } from "./footer";
import { clamp } from "./format";
import { Links, type Selection } from "./links";
import type { Kernel, Outlook, Place, Target, Trace } from "./messages";
import { OpPanel } from "./op/panel";
import type { Context } from "./pane";
import type { Requests } from "./requests";
import { scopeBar } from "./scope";
import { Search } from "./search/view";
import { SourcePane } from "./source";
import type { Layout } from "./sparse/messages";
import { LayoutView } from "./sparse/view";
import { splitter } from "./splitter";
import type { View } from "./target";

// These are in pixels. Outside JupyterLab, the window may be a frame that grows with the explorer.
const USUAL_HEIGHT = 760;
const [LEAST_HEIGHT, MOST_HEIGHT, MARGIN] = [400, 920, 12];
// Columns that would be narrower than this beside the source go below it. A long source, such as a
// model's, can't be read in a strip, so it stays beside narrower ones.
const [ROOMY, CRAMPED, LONG_SOURCE] = [560, 370, 12];

/** The widget's `selection`. */
export interface Selected {
  label?: string;
  lines?: number[];
  origins?: number[];
}

export class Explorer implements Frame {
  onSelect = (_selection: Selected) => {};
  readonly el: HTMLElement;
  readonly targets: Map<string, Target>;
  private readonly context: Context;
  private readonly source: SourcePane;
  private columns: Column[] = [];
  private readonly row = el("div", "kx-columns");
  private readonly answers = el("div", "kx-answers");
  private readonly scope = el("div", "kx-scope");
  private readonly side: HTMLElement;
  private readonly body: HTMLElement;
  private readonly details = el("div", "kx-details");
  private readonly search: Search;
  private readonly footer: Footer;
  private readonly observer = new ResizeObserver(() => requestAnimationFrame(() => this.refresh()));
  private readonly longest: number;
  private layout?: LayoutView;
  private page?: OpPanel;
  private annotated?: Outlook;
  private notebook: Element | null = null;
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
      chose: (selection) => this.tell(selection),
      showSource: (origins) => this.source.mark(origins),
      openLayout: (label) => this.openLayout(label),
      failed: (error) => this.footer.status.replaceChildren(error.message),
      retargeted: () => this.retargeted(),
      compare: (target, kernel) => this.compare(target, kernel),
    };
    links.estimate = trace.columns[0].outlook.estimate;
    this.targets = new Map(trace.columns.map((target) => [target.name, target]));
    this.source = new SourcePane(trace, links);

    this.search = new Search(this.context, {
      shown: () => this.columns.flatMap((column) => column.showing() ?? []),
      goTo: (target, spot) => {
        links.widen();
        this.columns.find(({ name }) => name === target)?.goTo(spot);
      },
    });

    this.side = el("div", "kx-side", this.search.el, this.source.el, this.details);
    this.longest = Math.max(...trace.sources.flatMap((s) => s.lines.map(([, t]) => t.length))) + 9;
    const [{ outlook, is_pending }] = trace.columns;
    if (links.seconds || outlook.estimate?.seconds || is_pending) this.longest += 6; // for the badges
    if (outlook.boundaries.length || is_pending) this.longest += 8;
    const least = trace.columns.some((target) => target.findings.length) ? 34 : 22;
    this.side.style.setProperty(
      "--kx-width",
      `min(max(${least}%, ${this.longest}ch), var(--kx-most))`,
    );
    const divider = splitter(this.side, (size, tall) => {
      if (tall) this.side.style.setProperty("--kx-height", `${size}px`);
      else this.side.style.setProperty("--kx-width", `clamp(10%, ${size}px, 80%)`);
    });
    this.body = el("div", "kx-body", this.side, divider, this.row);
    this.footer = new Footer(this.context, (by) => {
      for (const { deck } of this.columns) deck.reveal(by);
    });
    this.el = frame(this.answers, this.scope, this.body, this.footer.el);
    this.el.onkeydown = (event) => this.press(event);

    links.onHover = () => this.paint();
    links.onScope = () => {
      this.scope.replaceChildren(...scopeBar(links));
      this.source.rescope();
      for (const column of this.columns) column.rescope();
      this.refresh();
    };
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

  /** Pins what Python or another view selected. */
  select({ label, lines = [], origins }: Selected): void {
    const at = (places: Place[]) => places.some(([cell, line]) => !cell && lines.includes(line));
    const ids = origins ?? this.trace.origins.flatMap((places, id) => (at(places) ? id : []));
    const name = label ?? `Line${lines.length > 1 ? "s" : ""} ${lines.join(", ")}`;
    this.context.links.pin(origins || lines.length ? { label: name, origins: ids } : null);
  }

  /** Fills in the targets that the running cell has lowered since they were first shown. */
  arrive(columns: Target[]): void {
    for (const arrived of columns) {
      const target = this.targets.get(arrived.name);
      if (!target?.is_pending || arrived.is_pending) continue;
      Object.assign(target, arrived);
      for (const column of this.columns) column.arrived(target);
    }
    this.retargeted();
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
    const shown = this.columns.flatMap(({ name }) => this.targets.get(name) ?? []);
    const explain = (target: string) =>
      this.columns.find(({ name }) => name === target)?.goTo({ tab: "estimate" });
    this.answers.replaceChildren(...answerRows([...new Set(shown)], explain));
    this.source.showFindings(shown);
    if (this.annotated !== shown[0]?.outlook) {
      this.annotated = shown[0]?.outlook;
      this.context.links.estimate = this.annotated?.estimate ?? null;
      this.source.annotate(shown[0]);
    }
    this.refresh();
  }

  private compare(target: string, { name, origins }: Kernel): void {
    for (const column of this.columns) {
      const shown = column.name !== target && column.showing();
      const kernels = (shown && shown.tab === "kernels" && shown.target.kernels) || [];
      // Another card's kernel for the same operations may have another name.
      const alike = kernels.filter((k) => k.is_tuned && `${k.origins}` === `${origins}`);
      const match = alike.find((k) => k.name === name) ?? alike[0];
      if (match) column.goTo({ tab: "kernels", kernel: kernels.indexOf(match), stage: "configs" });
    }
  }

  /** Shows a sparse input's pattern and storage, below the explorer. */
  private async openLayout(label: string): Promise<void> {
    const { requests } = this.context;
    const path = ["layout", label];
    const close = () => {
      this.layout?.dispose();
      this.layout?.el.remove();
    };
    this.footer.status.replaceChildren(`Reading ${label}`);
    try {
      const layout = await requests.get<Layout>(path);
      close();
      this.layout = new LayoutView(layout, requests, path, button("×", close, "Close this layout"));
      this.el.append(this.layout.el);
      this.refresh();
    } catch (error) {
      this.footer.status.replaceChildren((error as Error).message);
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

  private press(event: KeyboardEvent): void {
    const typing = (event.target as HTMLElement).matches("input, select");
    if (event.key === "Escape") this.context.links.pin(null);
    if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "/") this.search.field.select();
    else if (event.key === "f") this.footer.toggleFullScreen();
    else if (event.key === "?") this.footer.toggleKeys();
    else return;
    event.preventDefault();
  }

  private tell(selection: Selection | null): void {
    if (!selection) this.onSelect({});
    else {
      const { label, origins, facts } = selection;
      const lines = this.context.links.lines(origins)[0];
      this.onSelect({ label, lines, origins: [...origins], ...facts });
    }
  }

  private pinned(clicked: Element | null): void {
    const { pinned } = this.context.links;
    this.el.classList.toggle("kx-has-pin", pinned !== null);
    this.tell(pinned);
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
    this.search.follow();
    this.paint();
    this.fit();
    const { pinned } = this.context.links;
    const several = this.columns.length > 1;
    const status = this.columns
      .flatMap(({ name, deck }) =>
        deck.status() ? `${several ? `${name}: ` : ""}${deck.status()}` : [],
      )
      .join(" · ");
    this.footer.status.replaceChildren(
      ...(pinned ? [el("b", "", pinned.label), status && ` → ${status}`] : [status]),
    );
  }

  /** Grows to fit but never shrinks, so that changing tabs doesn't make the notebook jump. */
  private fit(): void {
    const [width, n] = [this.el.clientWidth, this.columns.length];
    const isLong = this.trace.sources.flatMap(({ lines }) => lines).length > LONG_SOURCE;
    const side = Math.min(this.longest * 8, width * (n > 1 ? 0.3 : 0.4)); // as --kx-most has it
    const least = n * (isLong ? CRAMPED : ROOMY);
    const stacked = n > 1 ? width - side < least : 0 < width && width < ROOMY;
    this.el.classList.toggle("kx-several", n > 1);
    this.el.classList.toggle("kx-stacked", stacked);
    this.el.classList.toggle("kx-narrow", !stacked && this.longest * 7 > side * 1.45);
    if (this.body.style.height !== this.fitted || this.el.matches(":fullscreen")) return; // dragged
    const beside = this.search.height() + this.source.content.offsetHeight;
    const source = stacked ? 0 : beside + this.details.scrollHeight;
    const wanted = Math.max(this.tallest, 120, source, ...this.columns.map((c) => c.height()));
    const room = this.room();
    this.side.style.setProperty("--kx-strip", `${Math.min(180, room / 4)}px`);
    const strip = stacked ? this.side.offsetHeight : 0;
    this.tallest = Math.min(room - strip, Math.ceil(wanted));
    this.fitted = `${this.tallest + strip}px`;
    this.body.style.height = this.fitted;
  }

  /** Returns the height that the source and the columns can have, with all of the rest in view. */
  private room(): number {
    if (!this.notebook) {
      this.notebook = this.el.closest(".jp-WindowedPanel-outer");
      if (this.notebook) this.observer.observe(this.notebook);
    }
    const whole = clamp(this.notebook?.clientHeight || USUAL_HEIGHT, LEAST_HEIGHT, MOST_HEIGHT);
    const bars = [this.answers, this.scope, this.footer.el];
    return bars.reduce((left, bar) => left - bar.offsetHeight, whole - MARGIN);
  }
}
