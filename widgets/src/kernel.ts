// One kernel: a bar of facts, above its code, its later stages or its configurations.

import { badges, configsPane, tensorCores } from "./configs";
import { onDemand } from "./demand";
import { button, el, Tabs } from "./dom";
import { editPane } from "./edit";
import { facts } from "./facts";
import type { Config, Configs, Kernel } from "./messages";
import { type Context, Deck, notice, type Pane, type Spot } from "./pane";
import { place } from "./place";
import type { Path } from "./requests";
import { TextPane } from "./text";

const BAR = 52; // pixels, until it can be measured

export class KernelPane implements Pane {
  readonly el: HTMLElement;
  private readonly deck: Deck;
  private readonly tabs: Tabs;
  private readonly bar: HTMLElement;
  private readonly facts = el("div", "kx-kernel-facts");
  private readonly source: TextPane;
  private readonly path: Path;
  private readonly owner: string;
  private table?: ReturnType<typeof configsPane>;
  /** The row of the configurations that was chosen in place of the kernel's own. */
  private row: number | null = null;
  private tab = "";
  private edits = 0;

  constructor(
    private readonly context: Context,
    target: string,
    private readonly kernel: Kernel,
    index: number,
    /** The stage that the user last chose, for this kernel or another. */
    private readonly choices: { stage?: string },
    private readonly onCompiled: () => void,
  ) {
    this.path = [target, "kernels", index];
    this.owner = `${target} ${kernel.name}`;
    this.deck = new Deck(context);
    this.source = new TextPane(context, kernel, this.owner);
    const names = [...new Set([kernel.language, ...Object.keys(kernel.stages)])];
    if (kernel.is_tuned) names.push("configs");
    if (kernel.choices) names.push(kernel.choices.name);
    this.tabs = new Tabs("kx-switch", names, (tab) => {
      choices.stage = tab;
      this.choose(tab);
      if (tab === "configs") context.compare?.(target, kernel);
    });
    const hasTabs = names.length > 1 || kernel.is_editable; // a tab leads back from its cells
    const language = hasTabs ? this.tabs.el : el("span", "kx-tag", kernel.language);
    const edit = kernel.is_editable && button("Edit", () => this.edit());
    if (edit) edit.title = "Add two cells below: this kernel, and a launch that checks it";
    const name = Object.assign(el("span", "kx-name", kernel.name), { title: kernel.name });
    const top = el("div", "kx-kernel-title", name, language, edit);
    this.bar = el("div", "kx-kernel-bar", top, place(kernel, context), this.facts);
    this.el = el("div", "kx-kernel-code", this.bar, this.deck.el);
    this.describe();
  }

  /** Opens the stage that was last chosen or, if this kernel has none such, its own code. */
  follow(): void {
    const { stage = "" } = this.choices;
    this.choose(stage in this.kernel.stages ? stage : this.kernel.language);
  }

  height(): number {
    return this.deck.height() + (this.bar.offsetHeight || BAR);
  }

  paint(): void {
    this.deck.paint();
  }

  reveal(step?: 1 | -1): void {
    this.deck.reveal(step);
  }

  goTo(spot: Spot): void {
    if (spot.line) this.pick(null); // a search reads the kernel's own stages
    this.choose(spot.stage ?? this.kernel.language);
    this.deck.goTo(spot);
  }

  dispose(): void {
    this.deck.dispose();
  }

  private config(): Config | null {
    const { config, configs } = this.kernel;
    return configs && this.row !== null ? configs.rows[this.row][1] : config;
  }

  private choose(tab: string): void {
    const { context, kernel } = this;
    const isStage = tab in kernel.stages;
    this.tab = tab;
    this.tabs.mark(tab);
    this.deck.show(isStage ? `${tab} ${this.row}` : tab, () => {
      if (isStage) return this.stage(tab);
      if (tab === "configs") return this.configs();
      return tab === kernel.choices?.name
        ? new TextPane(context, kernel.choices, this.owner)
        : this.source;
    });
  }

  private stage(tab: string): Pane {
    const { context, kernel, row } = this;
    const config = this.config();
    if (config?.problem && !config.resources) return notice(config.problem);
    const { stages } = config && row !== null ? config : kernel;
    const path = row === null ? [...this.path, tab] : [...this.path, "configs", row, tab];
    const isNew = !stages[tab];
    return onDemand(context, stages[tab], path, (stage) => {
      stages[tab] = stage;
      if (isNew) this.compiled();
      return new TextPane(
        context,
        { ...stage, backward: kernel.backward },
        `${this.owner}${row === null ? "" : ` [${row}]`}, ${tab}`,
      );
    });
  }

  private configs(): Pane {
    const { context, kernel } = this;
    return onDemand<Configs>(context, kernel.configs, [...this.path, "configs"], (configs) => {
      kernel.configs = configs;
      this.compiled();
      this.table = configsPane(configs, (row, tab) => {
        this.pick(row === configs.shown ? null : row);
        this.choices.stage = tab;
        if (tab) this.choose(tab);
      });
      this.table.mark(this.row ?? configs.shown);
      return this.table;
    });
  }

  private pick(row: number | null): void {
    this.row = row;
    this.table?.mark(row ?? this.kernel.configs?.shown ?? null);
    this.describe();
  }

  /** Python has compiled the kernel by now, so asking for the rest is quick. */
  private async compiled(): Promise<void> {
    const { context, kernel } = this;
    try {
      if (kernel.is_tuned) {
        kernel.config ??= await context.requests.get<Config>([...this.path, "config"]);
      }
    } catch (error) {
      return context.failed?.(error as Error);
    }
    this.describe();
    this.onCompiled();
  }

  private compile(): void {
    const { context, kernel, deck } = this;
    this.tabs.mark(kernel.language);
    this.tab = "compiling";
    deck.show(this.tab, () =>
      onDemand<Config>(context, null, [...this.path, "config"], (config) => {
        kernel.config = config;
        this.compiled();
        if (this.tab === "compiling") this.choose(kernel.language);
        return notice("");
      }),
    );
  }

  private edit(): void {
    // A second click, before any cells have been added, goes back to the same request.
    const tab = `edit ${this.edits}`;
    const back = () => {
      this.edits++;
      if (this.tab === tab) this.choose(this.kernel.language);
    };
    this.tab = tab;
    this.tabs.mark(tab);
    this.deck.show(tab, () => editPane(this.context, [...this.path, "cells"], this.el, back));
  }

  private describe(): void {
    const { kernel } = this;
    const config = this.config();
    const said = el("span", "", ...facts(kernel, config));
    said.title = [...said.children].map((fact) => fact.textContent).join(" · ");
    if (config?.problem) said.title = `${config.problem}\n${said.title}`;
    const compile = kernel.is_tuned && !config && button("Compile", () => this.compile());
    if (compile) compile.title = "Compile it, for its occupancy and each load's and store's width";
    const first = compile || (config && tensorCores(config));
    this.facts.replaceChildren(first || "", said);
    this.source.setBadges(badges(config));
    const { requests } = this.context;
    const { stages } = config && this.row !== null ? config : kernel;
    this.tabs.fade((tab) => {
      const held = tab === "configs" ? kernel.configs : stages[tab];
      return held === null && requests.isUnsaved([...this.path, tab]);
    });
  }
}
