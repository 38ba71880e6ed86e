// An operator's page: a list of its rules and stages, beside the one that is chosen.

import { onDemand } from "../demand";
import { button, code, el, prose, Tabs } from "../dom";
import type { Listing } from "../messages";
import { type Context, Deck, type Pane } from "../pane";
import { TextPane } from "../text";
import type { Handling, Page, Shown } from "./messages";

export class PageView {
  readonly el: HTMLElement;
  tab = "";
  onChoose = () => {};
  private readonly deck: Deck;
  private readonly tabs: Tabs;
  private readonly panes = new Map<string, () => Pane>();

  constructor(
    private readonly context: Context,
    readonly page: Page,
    private readonly open: (name: string) => void,
  ) {
    const { name, rules, stages, inductor } = page;
    const { panes } = this;
    if (rules.length) panes.set("overview", () => this.overview());
    for (const rule of rules) panes.set(rule.name, () => this.sourced(rule));
    if (inductor !== false) {
      panes.set("Inductor", () =>
        onDemand<Handling>(context, inductor, ["op", name, "inductor"], (h) => this.sourced(h)),
      );
    }
    const firstStage = panes.size;
    for (const [stage, note, ready] of stages) {
      panes.set(stage, () =>
        onDemand<Shown>(context, ready, ["op", name, "stages", stage], ({ listing, call }) =>
          this.sourced({ note, listing }, call),
        ),
      );
    }
    this.deck = new Deck(context);
    this.tabs = new Tabs("kx-op-tabs", [...panes.keys()], (tab) => {
      this.choose(tab);
      this.onChoose();
    });
    const buttons = [...this.tabs.el.children];
    rules.forEach((rule, i) => {
      if (!rule.present) buttons[i + 1].append(el("span", "kx-op-none", "none"));
    });
    if (rules.length) buttons[1].before(el("h6", "", "Rules"));
    buttons[firstStage].before(el("h6", "", "Stages"));
    this.el = el("div", "kx-op-body", this.tabs.el, this.deck.el);
    this.choose();
  }

  dispose(): void {
    this.deck.dispose();
  }

  /** Opens a tab or, if this page has no such tab, the one that it opens on. */
  choose(wanted = ""): void {
    const tab = this.panes.has(wanted) ? wanted : this.page.opens_on;
    this.tab = tab;
    this.tabs.mark(tab);
    this.deck.show(tab, this.panes.get(tab) as () => Pane);
  }

  /** Returns a pane with a sentence, then the call if there is one, then code. */
  private sourced({ note, listing }: Omit<Handling, "kind">, call?: Listing | null): Pane {
    const text = listing && new TextPane(this.context, listing, "");
    const caption = note && paragraph(note);
    const element = el("div", "kx-op-sourced", caption, call && lines(call), text?.el);
    return { el: element, height: () => 0, dispose: () => text?.dispose() };
  }

  private overview(): Pane {
    const { page } = this;
    const facts = el("div", "kx-op-facts");
    const fact = (title: string, ...content: (Node | string)[]) =>
      facts.append(el("div", "kx-dim", title), el("div", "", ...content));
    if (page.schema) fact("Schema", el("code", "", page.schema));
    if (page.inductor !== false) {
      fact(
        "Inductor",
        this.later(page.inductor, "inductor", ({ kind, note }: Handling) =>
          el("span", "", el("b", `kx-op-${kind}`, kind), ` ${note}`),
        ),
      );
    }
    fact(
      page.own_call ? "Your call" : "Sample call",
      this.later(page.sample, "sample", ({ listing }) =>
        listing ? lines(listing) : "None. Give %op a call of your own.",
      ),
    );
    const [first, , shown] = page.stages[0];
    if (shown) fact(first, lines(shown.listing));
    const others = page.overloads.filter(([name]) => name !== page.name);
    const links = others.map(([name, schema]) =>
      Object.assign(
        button(name.split(".")[2], () => this.open(name)),
        { title: schema },
      ),
    );
    if (others.length) fact("Overloads", el("div", "kx-op-links", ...links));
    for (const [title, values] of page.facts) fact(title, values.join(", "));
    const doc = page.doc.map(([kind, text]) =>
      kind === "code" ? el("div", "kx-op-code", text) : paragraph(text),
    );
    const title = page.doc_of ? `From the documentation of \`${page.doc_of}\`` : "No documentation";
    const findings = page.findings.map(({ message }) =>
      el("div", "kx-finding", paragraph(message)),
    );
    const docs = el("div", "kx-op-doc", el("h6", "", paragraph(title)), ...doc);
    return { el: el("div", "kx-op-overview", ...findings, facts, docs), height: () => 0 };
  }

  /** A fact that only the helper process knows fills in while the rest is being read. */
  private later<T>(
    ready: T | null,
    part: string,
    show: (value: T) => Node | string,
  ): Node | string {
    if (ready !== null) return show(ready);
    const step = el("span");
    const { answer, stop } = this.context.requests.ask<T>(["op", this.page.name, part], (text) =>
      step.replaceChildren(text),
    );
    const waiting = [el("span", "kx-spinner"), step, button("Stop", stop)];
    const line = el("span", "kx-progress kx-dim", ...waiting);
    const again = button("Try again", () => line.replaceWith(this.later(null, part, show)));
    answer.then(
      (value) => line.replaceWith(show(value)),
      (error) => line.replaceChildren(error.message, again),
    );
    return line;
  }
}

function lines({ text, spans }: Listing): HTMLElement {
  return el(
    "div",
    "kx-op-code",
    ...text.split("\n").map((line, i) => el("div", "", code(line, spans[i]))),
  );
}

function paragraph(text: string): HTMLElement {
  return el("p", "", ...prose(text));
}
