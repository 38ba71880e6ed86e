// The lanes and their slider. Only the events around the current one exist in the page.

import { el, scrollWithin } from "../dom";
import { clamp, number } from "../format";
import type { Links } from "../links";
import type { Timeline } from "./messages";
import { KINDS, turnText } from "./words";

const NARROWEST = 13; // pixels for an event
const WIDEST = 44;

export function mark(kind: string): HTMLElement {
  const element = el("i", "kx-mark");
  element.dataset.kind = KINDS[kind];
  return element;
}

export class Lanes {
  readonly el: HTMLElement;
  private readonly slider = el("input");
  private readonly axis = el("div", "kx-axis");
  private readonly bands = el("div", "kx-bands");
  private readonly cursor = el("div", "kx-now");
  private readonly marks = el("div", "kx-marks");
  private readonly track = el("div", "kx-track", this.bands, this.cursor, this.marks);
  private readonly scroller: HTMLElement;
  private readonly names: HTMLElement[];
  private readonly shown = el("span", "kx-dim kx-shown");
  private readonly observer = new ResizeObserver(() => this.resized());
  private first = 0;
  private room = 0;
  private pitch = WIDEST;
  private at = 0;

  constructor(
    private readonly timeline: Timeline,
    private readonly links: Links,
    go: (event: number) => void,
  ) {
    this.names = timeline.lanes.map(({ name, type, role }) => {
      const label = el("div", "kx-lane", el("b", "", name), el("span", "", `${type} ${role}`));
      label.title = `${name}: ${type} ${role}`;
      return label;
    });
    Object.assign(this.slider, {
      type: "range",
      max: timeline.lane.length - 1,
      ariaLabel: "Event",
    });
    this.slider.oninput = () => go(this.slider.valueAsNumber);
    const under = ({ clientX }: MouseEvent) => {
      const column = Math.floor((clientX - this.track.getBoundingClientRect().left) / this.pitch);
      return column < this.room ? this.first + Math.max(0, column) : null;
    };
    this.track.onclick = (event) => go(under(event) ?? this.at);
    this.track.onmousemove = (event) => {
      const at = under(event);
      links.hover(at === null ? null : { label: "", origins: [timeline.origin[at]] });
    };
    this.track.onmouseleave = () => links.hover(null);
    this.scroller = el("div", "kx-lanes", el("div", "", ...this.names), this.track);
    const scrub = el("div", "kx-scrub", this.shown, this.slider);
    const axis = timeline.turns.some(turnText) && el("div", "kx-axes", this.axisTitle(), this.axis);
    this.el = el("div", "kx-timeline", axis, this.scroller, scrub);
    const longest = timeline.lanes.reduce(
      (most, { name, type, role }) => Math.max(most, name.length + type.length + role.length),
      0,
    );
    this.el.style.setProperty("--kx-names", `min(30%, ${Math.max(130, longest * 7 + 36)}px)`);
    this.observer.observe(this.track);
  }

  show(at: number): void {
    this.at = this.slider.valueAsNumber = at;
    if (!this.room) return;
    if (at < this.first || at >= this.first + this.room) this.draw();
    this.cursor.style.left = `${(at - this.first) * this.pitch}px`;
    const name = this.names[this.timeline.lane[at]];
    this.el.querySelector(".kx-lane.kx-current")?.classList.remove("kx-current");
    name.classList.add("kx-current");
    scrollWithin(this.scroller, name);
  }

  /** While a line is hovered or pinned, the events of other lines fade. */
  paint(): void {
    const chosen = (this.links.hovered?.label ? this.links.hovered : this.links.pinned)?.set;
    [...this.marks.children].forEach((each, i) => {
      each.classList.toggle(
        "kx-faded",
        chosen?.has(this.timeline.origin[this.first + i]) === false,
      );
    });
  }

  dispose(): void {
    this.observer.disconnect();
  }

  private axisTitle(): HTMLElement {
    const has = (part: 0 | 1) => this.timeline.turns.some((turn) => turn[part].length);
    const titles = [has(0) && "grid step", has(1) && "iteration"].filter(Boolean);
    return el("span", "kx-dim", titles.join(" · "));
  }

  private resized(): void {
    const [width, count] = [this.track.clientWidth, this.timeline.lane.length];
    if (!width) return;
    this.room = clamp(Math.floor(width / NARROWEST), 1, count);
    this.pitch = Math.min(WIDEST, width / this.room);
    this.el.style.setProperty("--kx-pitch", `${this.pitch}px`);
    this.track.style.setProperty("--kx-span", `${this.room * this.pitch}px`);
    // While all events are in view, the slider's thumb lies under the current one.
    const inset = this.room === count ? Math.max(0, this.pitch / 2 - 8) : 0;
    this.slider.style.width = `${this.room * this.pitch - 2 * inset}px`;
    this.slider.style.marginLeft = `${inset}px`;
    this.draw();
    this.show(this.at);
  }

  private draw(): void {
    const { lane, kind, origin, turn, problems } = this.timeline;
    this.first = clamp(this.at - (this.room >> 1), 0, lane.length - this.room);
    const events = Array.from({ length: this.room }, (_, i) => this.first + i);
    this.marks.replaceChildren(
      ...events.map((at, i) => {
        const element = el("span", problems[at] ? "kx-flagged" : "", mark(kind[at]));
        element.style.left = `${i * this.pitch}px`;
        element.style.top = `calc(${lane[at]} * var(--kx-lane))`;
        element.title = [`Event ${number(at)}`, ...(problems[at] ?? [])]
          .join(", ")
          .replaceAll("_", " ");
        this.links.colour(element, [origin[at]]);
        return element;
      }),
    );
    const starts = events.filter((at, i) => !i || turn[at] !== turn[at - 1]);
    this.drawTurns(starts);
    const all = this.room === lane.length;
    this.shown.textContent = all
      ? ""
      : `showing ${number(this.first)}–${number(events.at(-1) ?? 0)}`;
    this.paint();
  }

  /** A band for each iteration or grid step, and a label wherever there is room for one. */
  private drawTurns(starts: number[]): void {
    const { turn, turns } = this.timeline;
    this.bands.replaceChildren();
    this.axis.replaceChildren();
    let free = 0;
    starts.forEach((at, i) => {
      const [grid, iteration, backward] = turns[turn[at]];
      const left = (at - this.first) * this.pitch;
      const band = el("div", turn[at] % 2 ? "kx-odd" : "");
      band.style.left = `${left}px`;
      band.style.width = `${((starts[i + 1] ?? this.first + this.room) - at) * this.pitch}px`;
      this.bands.append(band);
      const parts = [grid.length && `(${grid})`, iteration.join()].filter(Boolean);
      const text = parts.join(" ") || (backward ? "backward" : "");
      if (!text || left < free || (!i && this.first && turn[at - 1] === turn[at])) return;
      const label = el("span", "", text);
      label.style.left = `${left}px`;
      free = left + text.length * 5.6 + 6;
      if (free < this.room * this.pitch + 12) this.axis.append(label);
    });
  }
}
