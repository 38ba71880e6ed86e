// A column of the explorer: a menu of targets, above the chosen one's tabs and panes.

import { onDemand } from "./demand";
import { button, el, menu } from "./dom";
import type { Target, Trace } from "./messages";
import { type Context, Deck, type Spot } from "./pane";
import { splitter } from "./splitter";
import { TargetPane, type View } from "./target";

/** What a column needs from the explorer around it. */
export interface Frame {
  trace: Trace;
  /** The targets that have arrived, by name. */
  targets: Map<string, Target>;
  add(target: string, view: View): void;
  close(column: Column): void;
  retargeted(): void;
}

export class Column {
  readonly el: HTMLElement;
  readonly deck: Deck;
  name = "";
  private isTouched = false;
  private readonly header: HTMLElement;
  private readonly menu: HTMLSelectElement;
  private readonly title = el("span", "kx-device");
  private readonly absent = el("span", "kx-absent");
  private readonly tabs = el("div", "kx-tab-row");
  private readonly panes = new Map<string, TargetPane>();

  constructor(
    private readonly context: Context,
    private readonly frame: Frame,
    name: string,
    private wanted: View,
  ) {
    const { framework, targets, columns } = frame.trace;
    const names = [...new Set([...targets, ...columns.map((column) => column.name)])];
    this.deck = new Deck(context);
    this.menu = menu("Target", names, (chosen) => this.choose(chosen));
    const add = menu("Add a target", names, (other) => frame.add(other, this.view()), "+ Compare");
    const close = button("×", () => frame.close(this), "Close this target");
    for (const option of [...this.menu.options, ...add.options]) {
      const { value } = option;
      if (value && !frame.targets.has(value) && context.requests.isUnsaved([value])) {
        option.text = `${value} (not saved)`;
      }
    }
    add.className = "kx-add";
    add.hidden = names.length < 2;
    close.className = "kx-close";
    const whose = el("span", "kx-title", el("b", "", framework), " for");
    this.header = el(
      "div",
      "kx-header",
      el("div", "kx-target", whose, this.menu, this.title, this.absent),
      this.tabs,
      el("div", "kx-column-tools", add, close),
    );
    this.el = el("div", "kx-column", this.header, this.deck.el);
    this.el.append(
      splitter(this.el, (width) => this.el.style.setProperty("--kx-flex", `0 0 ${width}px`)),
    );
    for (const event of ["pointerdown", "wheel", "keydown"]) {
      const touch = () => (this.isTouched = true);
      this.el.addEventListener(event, touch, { capture: true, passive: true });
    }
    this.choose(name);
  }

  /** Opens on a target's new kernels, unless someone is looking at something else here. */
  arrived({ name, opens_on }: Target): void {
    const pane = this.panes.get(name);
    const isInUse = this.isTouched || this.context.links.pinned;
    pane?.renew(isInUse ? pane.view() : { tab: opens_on });
  }

  height(): number {
    return this.header.offsetHeight + this.deck.height();
  }

  showing(): { target: Target; tab: string } | undefined {
    const pane = this.panes.get(this.name);
    return pane && { target: pane.target, tab: pane.view().tab };
  }

  goTo(spot: Spot): void {
    this.panes.get(this.name)?.open({ tab: spot.tab ?? "" });
    this.deck.goTo(spot);
  }

  /** Opens the same tab again, now that another module has been chosen. */
  rescope(): void {
    this.panes.get(this.name)?.open(this.view());
  }

  private view(): View {
    return this.panes.get(this.name)?.view() ?? this.wanted;
  }

  private choose(name: string): void {
    const { context, frame } = this;
    this.wanted = this.view();
    this.name = this.menu.value = name;
    this.present();
    this.deck.show(name, () =>
      onDemand(context, frame.targets.get(name) ?? null, [name], (target) => {
        frame.targets.set(name, target);
        const pane = new TargetPane(context, target, target.graph ?? frame.trace.graph);
        this.panes.set(name, pane);
        if (name === this.name) this.present();
        return pane;
      }),
    );
  }

  /** Names the chosen target and opens its tab, once it has arrived. */
  private present(): void {
    const pane = this.panes.get(this.name);
    const title = pane?.target.title ?? "";
    this.title.textContent = this.title.title = title.toLowerCase() === this.name ? "" : title;
    const where = pane?.target.host ? `on ${pane.target.host}` : "";
    const without = pane?.target.attached === false ? "without this device" : "";
    const words = without ? ["generated", where, without] : [where];
    this.absent.textContent = words.filter(Boolean).join(" ");
    this.tabs.replaceChildren(pane?.tabs.el ?? "");
    pane?.open(this.wanted);
    if (this.el.isConnected) this.frame.retargeted();
  }
}
