// A stage that has nodes, in three forms: its graph, its text, and the target's graph of kernels.

import { Tabs } from "./dom";
import { type Context, Deck, type Pane, type Spot } from "./pane";

export type Form = "Graph" | "Text" | "By kernel";

const BAR = 30; // pixels, for the switch

export class StagePane extends Deck {
  readonly tabs: Tabs;

  constructor(
    context: Context,
    private readonly forms: { Graph: () => Pane } & Partial<Record<Form, () => Pane>>,
    public form: Form,
  ) {
    super(context);
    this.tabs = new Tabs("kx-switch", Object.keys(forms), (name) => this.choose(name as Form));
    this.el.append(this.tabs.el);
    this.el.classList.add("kx-stage");
    this.choose(form);
  }

  height(): number {
    return super.height() + (this.form === "Text" ? BAR : 0);
  }

  goTo(spot: Spot): void {
    if (spot.node === undefined) this.choose("Text");
    else if (this.form === "By kernel" || !spot.line) this.choose("Graph");
    super.goTo(spot);
  }

  private choose(form: Form): void {
    this.form = form;
    this.tabs.mark(form);
    this.show(form, this.forms[form] ?? this.forms.Graph);
  }
}
