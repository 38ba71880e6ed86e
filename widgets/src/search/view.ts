// The search field above the source, and its results: a count for each stage, and one's matches.

import { button, el, scrollWithin } from "../dom";
import { number } from "../format";
import type { GraphNode, Stage, Target } from "../messages";
import type { Context, Spot } from "../pane";
import { type Hit, inKernels, inStage, parse } from "./find";

const PAGE = 100; // results drawn at a time
const PAUSE = 120; // milliseconds after a key

interface Shown {
  target: Target;
  tab: string;
}

export interface Searched {
  /** The targets on show, each with its open tab. */
  shown(): Shown[];
  goTo(target: string, spot: Spot): void;
}

interface Section {
  name: string;
  /** Several targets can share their first graph. */
  targets: string[];
  tab: string;
  hits: Hit[];
}

export class Search {
  readonly field = Object.assign(el("input"), { type: "search", spellcheck: false });
  private readonly stages = el("div", "kx-search-stages");
  private readonly rest = el("div", "kx-search-rest");
  private readonly list = el("div", "kx-search-list");
  readonly el = el("div", "kx-search", this.field, this.stages, this.list, this.rest);
  private sections: Section[] = [];
  private section?: Section;
  private rows: HTMLElement[] = [];
  private cursor = -1;
  private timer = 0;
  private computing = false;
  /** What had been computed at the last search, and the tabs that were open. */
  private covered = "";
  private tabs: string[] = [];
  /** Why a stage couldn't be computed, by its section's name. */
  private readonly failed = new Map<string, string>();

  constructor(
    private readonly context: Context,
    private readonly searched: Searched,
  ) {
    const { field, list } = this;
    field.placeholder = "Search";
    field.ariaLabel = field.title = "Search every stage by operation, name, shape or dtype (/)";
    field.oninput = () => {
      clearTimeout(this.timer);
      this.timer = setTimeout(() => this.search(), PAUSE);
    };
    field.onkeydown = (event) => {
      const step = { Enter: event.shiftKey ? -1 : 1, ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!step || event.isComposing) return;
      event.preventDefault();
      if (this.timer) this.search();
      const size = this.section?.hits.length;
      if (size) this.choose(Math.max(0, Math.min(this.cursor + step, size)) % size);
    };
    list.onscroll = () => {
      if (list.scrollTop + 2 * list.clientHeight > list.scrollHeight) this.more();
    };
  }

  height(): number {
    return this.field.value ? 240 : this.el.offsetHeight;
  }

  /** Keeps the matches in step with the columns' targets and tabs, and with what has arrived. */
  follow(): void {
    if (!this.sections.length && !this.field.value.trim()) return;
    const shown = this.searched.shown();
    const changed = shown.find(({ tab }, i) => tab !== this.tabs[i]);
    this.tabs = shown.map(({ tab }) => tab);
    if (this.covered !== coverage(shown) && !this.computing) this.search();
    const section = changed && this.sectionOf(changed);
    if (section && section !== this.section) this.open(section);
  }

  private sectionOf({ target, tab }: Shown): Section | undefined {
    return this.sections.find((each) => each.tab === tab && each.targets.includes(target.name));
  }

  private search(): void {
    clearTimeout(this.timer);
    this.timer = 0;
    const typed = this.field.value.trim();
    const query = parse(typed);
    const columns = this.searched.shown();
    this.covered = coverage(columns);
    this.tabs = columns.map(({ tab }) => tab);
    const shown = typed ? columns : [];
    const targets = [...new Set(shown.map(({ target }) => target))];
    const { links } = this.context;
    const found = new Set<GraphNode>();
    const missing: [Target, string][] = [];
    const of = (target: Target, tab: string, hits: Hit[]): Section => {
      const name = targets.length > 1 ? `${target.name} ${tab}` : tab;
      return { name, targets: [target.name], tab, hits };
    };
    const searchStage = (stage: Stage) => {
      const hits = inStage(stage, query, links);
      for (const { match } of hits) if (match) found.add(match);
      return hits;
    };
    const { graph } = links.trace;
    const sharing = targets.filter((target) => !target.graph).map(({ name }) => name);
    this.sections = sharing.length
      ? [{ name: graph.name, targets: sharing, tab: graph.name, hits: searchStage(graph) }]
      : [];
    for (const target of targets) {
      const own = target.graph;
      if (own) this.sections.push(of(target, own.name, searchStage(own)));
      for (const [tab, stage] of Object.entries(target.stages)) {
        if (stage) this.sections.push(of(target, tab, searchStage(stage)));
        else missing.push([target, tab]);
      }
      if (target.kernels) {
        this.sections.push(of(target, "kernels", inKernels(target.kernels, query, links)));
      } else missing.push([target, "kernels"]);
    }
    this.context.found = found;
    this.el.classList.toggle("kx-searching", Boolean(typed));
    const matching = this.sections.filter(({ hits }) => hits.length);
    const current = shown[0] && this.sectionOf(shown[0]);
    this.open(current?.hits.length ? current : (matching[0] ?? current ?? this.sections[0]));
    if (!this.computing) this.offer(missing);
    this.context.refresh();
  }

  private open(section?: Section): void {
    this.section = section;
    this.cursor = -1;
    this.rows = [];
    this.list.replaceChildren(section?.hits.length === 0 ? el("p", "kx-dim", "No match") : "");
    const chips = this.sections.map((each) => {
      const chip = button(`${each.name} ${number(each.hits.length)}`, () => {
        this.open(each);
        this.field.focus({ preventScroll: true });
      });
      chip.ariaPressed = `${each === section}`;
      return chip;
    });
    this.stages.replaceChildren(...chips);
    this.more();
  }

  private more(): void {
    const hits = this.section?.hits ?? [];
    for (const { within, title, note } of hits.slice(this.rows.length, this.rows.length + PAGE)) {
      const at = this.rows.length;
      if (within && within !== hits[at - 1]?.within) {
        this.list.append(
          Object.assign(el("div", "kx-search-within", el("bdi", "", within)), { title: within }),
        );
      }
      const row = el("div", "kx-search-hit", el("span", "", title), el("span", "kx-dim", note));
      row.onclick = () => this.choose(at);
      this.rows.push(row);
      this.list.append(row);
    }
  }

  private choose(at: number): void {
    if (!this.section) return;
    if (at >= this.rows.length) this.more();
    this.rows[this.cursor]?.removeAttribute("aria-current");
    this.cursor = at;
    this.rows[at].ariaCurrent = "true";
    scrollWithin(this.list, this.rows[at]);
    const { targets, tab, hits } = this.section;
    this.searched.goTo(targets[0], { ...hits[at], tab });
  }

  /** Names the stages that the search didn't cover, because nothing has computed them yet. */
  private offer(missing: [Target, string][]): void {
    const key = ([target, tab]: [Target, string]) => `${target.name} ${tab}`;
    const names = (some: typeof missing) => [...new Set(some.map(([, tab]) => tab))].join(", ");
    const lost = missing.filter((each) => this.failed.has(key(each)));
    const untried = missing.filter((each) => !lost.includes(each));
    const computeAll = async () => {
      this.computing = true;
      let stopped = false;
      for (const [target, tab] of untried) {
        if (stopped) break;
        const step = el("span", "", `Computing ${tab}`);
        const path = tab === "kernels" ? [tab] : ["stages", tab];
        const asked = this.context.requests.ask<never>([target.name, ...path], () => {});
        const stop = button("Stop", () => {
          stopped = true;
          asked.stop();
        });
        this.rest.replaceChildren(step, " ", stop);
        try {
          if (tab === "kernels") target.kernels ??= await asked.answer;
          else target.stages[tab] ??= await asked.answer;
        } catch (error) {
          if (!stopped) this.failed.set(key([target, tab]), (error as Error).message);
        }
      }
      this.computing = false;
      this.search();
    };
    const reasons = lost.map((each) => `${key(each)}: ${this.failed.get(key(each))}`).join("\n");
    this.rest.replaceChildren(
      untried.length ? button(`Also compute and search ${names(untried)}`, computeAll) : "",
      lost.length
        ? Object.assign(el("div", "", `Unavailable: ${names(lost)}`), { title: reasons })
        : "",
    );
  }
}

/** Says what there is to search. Stages only ever arrive, so counting them is enough. */
function coverage(shown: Shown[]): string {
  const arrived = (stages: Target["stages"]) => Object.values(stages).filter(Boolean).length;
  const each = shown.map(({ target: { name, stages, kernels } }) => {
    return [name, arrived(stages), kernels?.reduce((n, kernel) => n + arrived(kernel.stages), 1)];
  });
  return `${each}`;
}
