// One target's tabs, and the pane behind each.

import { costsPane } from "./costs";
import { onDemand } from "./demand";
import { Tabs } from "./dom";
import { estimatePane } from "./estimate";
import { GraphPane } from "./graph/view";
import { type Choices, KernelsPane } from "./kernels";
import type { Costs, Modules, Outlook, Stage, Target } from "./messages";
import { modulesPane } from "./modules";
import { type Context, Deck, notice, type Pane } from "./pane";
import { passesPane } from "./passes";
import { within } from "./scope";
import { type Form, StagePane } from "./stage";
import { TextPane } from "./text";

// What the browser adds to the messages that it keeps.
declare module "./messages" {
  interface Kernel {
    /** The measured time of all of its calls. */
    seconds?: number;
    /** Their estimated time, and its share of the whole run. */
    estimated?: [seconds: number, share: number];
    /** The least that they take, if it has no time model. */
    atLeast?: number;
  }
  interface Target {
    kernelGraph?: Stage;
  }
}

/** What a column is looking at, which it carries from one target to the next. */
export interface View {
  tab: string;
  form?: Form;
}

export class TargetPane extends Deck {
  readonly tabs: Tabs;
  private readonly names: string[];
  private readonly stages = new Map<string, StagePane>();
  private tab = "";
  private scope: unknown = null;
  private kernels?: KernelsPane;
  private readonly choices: Choices = {};

  /** `graph` is the first stage. */
  constructor(
    context: Context,
    readonly target: Target,
    private readonly graph: Stage,
  ) {
    super(context);
    const hasModules = context.links.trace.chains.some((chain) => chain.length);
    this.names = [graph.name, ...Object.keys(target.stages)];
    if (hasKernels(target)) this.names.push("kernels");
    if (hasModules && target.extra_tabs.length) this.names.push("modules");
    if (hasKernels(target)) this.names.push("costs", ...target.extra_tabs);
    this.tabs = new Tabs("kx-tabs", this.names, (tab) => this.open({ tab }));
    const { stages, kernels, outlook } = target;
    const held: Record<string, unknown> = { ...stages, kernels, estimate: outlook.estimate };
    this.tabs.fade((tab) => tab !== graph.name && !held[tab] && this.isUnsaved(tab));
  }

  view(): View {
    return { tab: this.tab, form: this.stages.get(this.tab)?.form };
  }

  open({ tab, form }: View): void {
    if (this.scope !== this.context.links.scope) {
      this.scope = this.context.links.scope;
      this.keepOnly("modules");
      this.stages.clear();
      this.kernels = undefined;
    }
    this.tab = this.names.includes(tab) ? tab : this.graph.name;
    this.tabs.mark(this.tab);
    this.show(this.tab, () => {
      const { context, target } = this;
      const path = [target.name, this.tab];
      switch (this.tab) {
        case "kernels":
          return this.kernelsPane();
        case "modules":
          return onDemand<Modules>(context, null, path, (modules) => {
            if (!target.outlook.estimate) this.lookAhead();
            const open = (to: string) => this.open({ tab: to === "graph" ? this.graph.name : to });
            return modules.rows.length ? modulesPane(context, modules, open) : notice(NO_KERNELS);
          });
        case "costs":
          return onDemand<Costs>(context, null, path, (costs) => costsPane(context, costs));
        case "estimate":
          return onDemand(context, target.outlook.estimate, path, (estimate) => {
            if (!target.outlook.estimate) this.lookAhead();
            return estimatePane(context, estimate);
          });
        case "passes":
          return onDemand<string[]>(context, null, path, (names) =>
            names.length ? passesPane(context, target.name, names) : notice(NO_PASSES),
          );
        default:
          return this.stagePane(form);
      }
    });
  }

  /** Drops the panes that were waiting for the kernels, and opens this view. */
  renew(view: View): void {
    this.keepOnly(this.graph.name);
    this.open(view);
  }

  private isUnsaved(part: string): boolean {
    return this.context.requests.isUnsaved([this.target.name, part]);
  }

  /** Fetches the estimate and the boundaries, now that the kernels have been generated. */
  private async lookAhead(): Promise<void> {
    const { context, target } = this;
    if (!target.extra_tabs.length) return;
    try {
      target.outlook = await context.requests.get<Outlook>([target.name, "outlook"]);
    } catch (error) {
      return context.failed?.(error as Error);
    }
    this.addEstimates();
    this.kernels?.refill();
    context.retargeted?.();
  }

  private addEstimates(): void {
    const { kernels, outlook } = this.target;
    const whole = outlook.estimate?.seconds || 1;
    for (const [i, seconds] of outlook.estimate?.kernels.entries() ?? []) {
      if (!kernels || !seconds) continue;
      kernels[i].estimated = [seconds, seconds / whole];
      kernels[i].atLeast = outlook.estimate?.at_least[i];
    }
  }

  private stagePane(form: Form = "Graph"): Pane {
    const { context, target, tab } = this;
    const ready = tab === this.graph.name ? this.graph : target.stages[tab];
    return onDemand(context, ready, [target.name, "stages", tab], (stage) => {
      if (tab in target.stages) target.stages[tab] = stage;
      const text = () => new TextPane(context, stage, `${target.name} ${tab}`);
      if (!stage.nodes.length && !stage.refused) return text();
      const graph = () => (stage.refused ? notice(stage.refused) : this.graphPane(stage));
      const byKernel = hasKernels(target) && { "By kernel": () => this.kernelGraphPane() };
      const forms = { Graph: graph, Text: text, ...byKernel };
      const pane = new StagePane(context, forms, form);
      pane.tabs.fade((name) => name === "By kernel" && this.isUnsaved("kernel graph"));
      this.stages.set(tab, pane);
      return pane;
    });
  }

  private graphPane(stage: Stage, showCode?: (kernel: number) => void): Pane {
    const part = within(stage, this.context.links);
    return part.nodes.length ? new GraphPane(this.context, part, showCode) : notice(NOT_HERE);
  }

  private kernelsPane(): Pane {
    const { context, target } = this;
    return onDemand(context, target.kernels, [target.name, "kernels"], (kernels) => {
      if (!target.kernels) this.lookAhead();
      target.kernels = kernels;
      this.addEstimates();
      for (const [i, seconds] of target.times?.kernels.entries() ?? [])
        kernels[i].seconds = seconds;
      if (!kernels.length) return notice(NO_KERNELS);
      if (!kernels.some(({ origins }) => context.links.inScope(origins))) return notice(NOT_HERE);
      this.kernels = new KernelsPane(context, target, kernels, this.choices);
      return this.kernels;
    });
  }

  private kernelGraphPane(): Pane {
    const { context, target } = this;
    return onDemand(context, target.kernelGraph ?? null, [target.name, "kernel graph"], (graph) => {
      target.kernelGraph = graph;
      if (!graph.nodes.length) return notice(graph.refused ?? NO_KERNELS);
      return this.graphPane(graph, (kernel) => {
        Object.assign(this.choices, { kernel, pin: context.links.pinned });
        this.kernels?.insist(kernel);
        this.open({ tab: "kernels" });
      });
    });
  }
}

// Lazy tensors run eager's own kernels, so none are generated or counted.
const hasKernels = ({ name }: Target) => name !== "lazy";

const NOT_HERE = "The chosen module has nothing here.";
const NO_PASSES = "No passes: no compiler changed this cell's work.";
const NO_KERNELS = "No kernels: the compiler found nothing left to compute.";
