// One stage: its text and, if it has nodes, its graph.

import { Tabs } from "./dom";
import { GraphPane } from "./graph/view";
import { type Context, Deck } from "./pane";
import { TextPane } from "./text";
import type { Stage } from "./wire";

export class StagePane extends Deck {
  private readonly forms = new Tabs("kx-switch", ["Graph", "Text"], (form) => this.choose(form));

  constructor(
    context: Context,
    private readonly stage: Stage,
  ) {
    super(context);
    this.choose(stage.nodes.length ? "Graph" : "Text");
  }

  tools(): HTMLElement[] {
    return this.stage.nodes.length ? [...super.tools(), this.forms.el] : super.tools();
  }

  private choose(form: string): void {
    this.forms.mark(form);
    this.show(form, () => new (form === "Graph" ? GraphPane : TextPane)(this.context, this.stage));
  }
}
