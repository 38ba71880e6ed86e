// The timeline: lanes above, and below them the source beside the current event's values.

import { button, el, frame, scrollWithin } from "../dom";
import { clamp, count, number } from "../format";
import { Links } from "../links";
import type { Trace } from "../messages";
import type { Requests } from "../requests";
import { SourcePane } from "../source";
import { Frames } from "./frames";
import { Lanes, mark } from "./lanes";
import type { Frame, Timeline } from "./messages";
import { block, map, tables } from "./values";
import { KINDS, turnText } from "./words";

const HINT =
  "← → step · Shift+← → by iteration · ↑ ↓ within a Ref · click a line to step through it";

/** The widget's `selection`: the current event, as Python sees it. */
export interface Current {
  event: number;
  ref: string;
  kind: string;
}

export class TimelineView {
  readonly el: HTMLElement;
  onGo = (_current: Current) => {};
  private readonly links: Links;
  private readonly source: SourcePane;
  private readonly lanes: Lanes;
  private readonly position = el("input");
  private readonly title = el("div", "kx-event");
  private readonly body = el("div", "kx-values");
  private readonly detail = el("div", "kx-detail", this.title, this.body);
  private readonly status = el("span", "kx-status", HINT);
  private readonly frames: Frames;
  private at = 0;

  constructor(
    private readonly timeline: Timeline,
    requests: Requests,
  ) {
    // The source pane and the links read only a trace's sources and origins.
    const trace = timeline as unknown as Trace;
    this.links = new Links(trace);
    this.source = new SourcePane(trace, this.links);
    this.source.showFindings([{ name: "", findings: timeline.findings }]);
    this.lanes = new Lanes(timeline, this.links, (at) => this.go(at));
    this.frames = new Frames(timeline, requests, {
      show: (shown) => this.show(shown),
      fail: (message) => this.fail(message),
      say: (news) => this.say(news),
    });
    this.el = frame(
      this.header(),
      this.lanes.el,
      el("div", "kx-refs-body", this.source.el, this.detail),
      el("div", "kx-footer", this.status),
    );
    this.el.classList.add("kx-refs");
    this.el.onkeydown = (event) => this.press(event);
    this.links.onHover = () => this.paint();
    this.links.onPin = () => {
      this.paint();
      if (this.links.pinned) this.seek(1, (at) => this.isPinned(at), true);
      this.say();
    };
    this.linkFindings();
    this.go(0);
  }

  dispose(): void {
    this.lanes.dispose();
  }

  private header(): HTMLElement {
    const { heading, lane, problems } = this.timeline;
    Object.assign(this.position, { type: "number", min: 0, max: lane.length - 1 });
    this.position.ariaLabel = "Go to event";
    this.position.style.width = `${`${lane.length}`.length + 5}ch`;
    this.position.onchange = () => this.goToTyped();
    const legend = Object.entries(KINDS).map(([key, name]) => el("span", "", mark(key), name));
    const toFinding = () => this.seek(1, (at) => at in problems, true);
    return el(
      "div",
      "kx-toolbar kx-refs-header",
      el("b", "", heading),
      el("span", "kx-kinds", ...legend),
      Object.keys(problems).length > 0 && button("Next finding", toFinding),
      el("label", "", "event", this.position),
      button("‹", () => this.step(-1), "Previous event"),
      button("›", () => this.step(1), "Next event"),
    );
  }

  /** A click on a finding goes to its next event. */
  private linkFindings(): void {
    const { problems, origin, origins } = this.timeline;
    for (const note of this.source.content.querySelectorAll<HTMLElement>(".kx-finding")) {
      let row = note.previousElementSibling as HTMLElement | null;
      while (row && !row.dataset.place) row = row.previousElementSibling as HTMLElement | null;
      const isOfLine = (at: number) =>
        origins[origin[at]].some((p) => p.join(":") === row?.dataset.place);
      const kind = note.dataset.kind ?? "";
      note.onclick = () => this.seek(1, (at) => problems[at]?.includes(kind) && isOfLine(at), true);
    }
  }

  private press(event: KeyboardEvent): void {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target === this.position) {
      // JupyterLab cancels Enter's `beforeinput` event, so the browser fires no change for it.
      if (event.key === "Enter") this.goToTyped();
      return;
    }
    const { lane } = this.timeline;
    const sideways = (by: 1 | -1) => (event.shiftKey ? this.stepTurn(by) : this.step(by));
    const within = (by: 1 | -1) => this.seek(by, (at) => lane[at] === lane[this.at]);
    const page = Math.ceil(lane.length / 10);
    const actions: Record<string, () => void> = {
      ArrowLeft: () => sideways(-1),
      ArrowRight: () => sideways(1),
      ArrowUp: () => within(-1),
      ArrowDown: () => within(1),
      PageUp: () => this.go(this.at - page),
      PageDown: () => this.go(this.at + page),
      Home: () => this.go(0),
      End: () => this.go(lane.length),
      Escape: () => this.links.pin(null),
    };
    if (!actions[event.key]) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key]();
  }

  private goToTyped(): void {
    const typed = this.position.valueAsNumber;
    this.go(Number.isNaN(typed) ? this.at : Math.round(typed));
  }

  private isPinned(at: number): boolean {
    return !this.links.pinned || this.links.matches([this.timeline.origin[at]]);
  }

  private step(by: 1 | -1): void {
    this.seek(by, (at) => this.isPinned(at));
  }

  /** Moves to the start of an iteration or grid step. */
  private stepTurn(by: 1 | -1): void {
    const { turn } = this.timeline;
    this.seek(by, (at) => turn[at] !== turn[at - 1]);
  }

  private seek(by: 1 | -1, accepts: (at: number) => boolean, wraps = false): void {
    const total = this.timeline.lane.length;
    for (let steps = 1; steps <= total; steps++) {
      const at = wraps ? (this.at + steps) % total : this.at + by * steps;
      if (at < 0 || at >= total) return;
      if (accepts(at)) {
        this.go(at);
        return;
      }
    }
  }

  go(to: number): void {
    const { lane, lanes, kind, origin, origins } = this.timeline;
    this.at = this.position.valueAsNumber = clamp(to, 0, lane.length - 1);
    this.want([this.at]); // first, so that Python works while the lanes are drawn
    this.lanes.show(this.at);
    const { content, el: scroller } = this.source;
    for (const row of content.querySelectorAll(".kx-current")) row.classList.remove("kx-current");
    const place = origins[origin[this.at]].at(-1)?.join(":");
    const row = content.querySelector<HTMLElement>(`[data-place="${place}"]`);
    row?.classList.add("kx-current");
    if (row) scrollWithin(scroller, row);
    this.onGo({ event: this.at, ref: lanes[lane[this.at]].name, kind: KINDS[kind[this.at]] });
  }

  private want(wanted: number[]): void {
    this.detail.ariaBusy = "true";
    this.frames.want(wanted);
  }

  private fail(message: string): void {
    this.title.replaceChildren();
    this.body.replaceChildren(el("span", "kx-alarm", message));
    this.detail.ariaBusy = "false";
  }

  private show(shown: Frame): void {
    const { lanes, lane, kind, origin, turn, turns, problems } = this.timeline;
    const [at, ref] = [this.at, lanes[lane[this.at]]];
    const colour = this.links.colours([origin[at]])[0] ?? "#8b949e";
    const line = this.links.where([origin[at]], true);
    const facts = [
      line && (/^\d/.test(line) ? `line ${line}` : line),
      turnText(turns[turn[at]]),
      `${number(shown.touched)} of ${count(shown.size[0] * shown.size[1], "element")}`,
    ];
    this.title.replaceChildren(
      el("b", "", mark(kind[at]), `${KINDS[kind[at]]} `, el("code", "", ref.name + shown.index)),
      el("span", "kx-dim", facts.filter(Boolean).join(" · ")),
      ...(problems[at] ?? []).map((name) => el("span", "kx-problem", name.replaceAll("_", " "))),
    );
    const blocks = shown.blocks.flatMap(([name, extent]) =>
      lanes.filter((l) => l.name === name).map((l) => block(l, extent, l === ref)),
    );
    const values = tables(shown, ref);
    this.body.replaceChildren(
      ...(blocks.length ? [el("div", "kx-blocks", ...blocks)] : []),
      ...(shown.map ? [map(shown, shown.map, colour, (corner) => this.want([at, ...corner]))] : []),
      values,
    );
    this.detail.style.setProperty("--kx-line", colour);
    this.detail.dataset.event = `${at}`;
    this.detail.ariaBusy = "false";
    const touched = values.querySelector<HTMLElement>(".kx-touched");
    if (touched) values.scrollLeft = touched.offsetLeft - values.clientWidth / 2;
    // It only grows, so that the notebook below doesn't jump at each step.
    this.el.style.setProperty("--kx-tallest", `${this.detail.offsetHeight}px`);
  }

  private say(news = ""): void {
    const { pinned } = this.links;
    const resting = pinned
      ? `${pinned.label}: ← → step through its events · Esc releases it`
      : HINT;
    if (this.status.textContent !== (news || resting)) this.status.textContent = news || resting;
  }

  private paint(): void {
    this.source.paint();
    this.lanes.paint();
  }
}
