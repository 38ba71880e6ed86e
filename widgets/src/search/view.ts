// The search field above the source, and its results: a count for each stage, and one's matches.

import { button, el, scrollWithin } from "../dom";
import { number } from "../format";
import type { Stage, Target } from "../messages";
import type { Context, Spot } from "../pane";
import { type Hit, inKernels, inStage, parse } from "./find";

const PAGE = 100; // results drawn at a time
const PAUSE = 120; // milliseconds after a key

export interface Searched {
  /** The targets on show, each with its open tab. */
  shown(): { target: Target; tab: string }[];
  goTo(target: string, spot: Spot): void;
}

interface Section {
  name: string;
  target: string;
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

  private search(): void {
    clearTimeout(this.timer);
    this.timer = 0;
    const typed = this.field.value.trim();
    const query = parse(typed);
    const shown = typed ? this.searched.shown() : [];
    const targets = [...new Set(shown.map(({ target }) => target))];
    const found = new Map<Stage, number[]>();
    const missing: [Target, string][] = [];
    const named = (target: Target, tab: string) =>
      targets.length > 1 ? `${target.name} ${tab}` : tab;
    const of = (target: Target, tab: string, hits: Hit[], name = named(target, tab)): Section => ({
      name,
      target: target.name,
      tab,
      hits,
    });
    const searchStage = (stage: Stage) => {
      const hits = inStage(stage, query, this.context.links.trace);
      found.set(
        stage,
        hits.flatMap((hit) => hit.node ?? []),
      );
      return hits;
    };
    const { graph } = this.context.links.trace;
    this.sections = typed ? [of(targets[0], graph.name, searchStage(graph), graph.name)] : [];
    for (const target of targets) {
      for (const [tab, stage] of Object.entries(target.stages)) {
        if (stage) this.sections.push(of(target, tab, searchStage(stage)));
        else missing.push([target, tab]);
      }
      if (target.kernels) {
        this.sections.push(of(target, "kernels", inKernels(target.kernels, query)));
      } else missing.push([target, "kernels"]);
    }
    this.context.found = found;
    this.el.classList.toggle("kx-searching", Boolean(typed));
    const matching = this.sections.filter(({ hits }) => hits.length);
    this.open(matching.find(({ tab }) => tab === shown[0].tab) ?? matching[0] ?? this.sections[0]);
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
    const { target, tab, hits } = this.section;
    this.searched.goTo(target, { ...hits[at], tab });
    scrollWithin(this.list, this.rows[at]);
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
