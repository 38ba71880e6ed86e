// The view of a sparse array: the pattern beside the buffers, each pointing into the other.

import { el } from "../dom";
import { clamp, count, number } from "../format";
import type { Path, Requests } from "../requests";
import { chart, finding, legend, table, WORDS } from "./figures";
import { List } from "./list";
import type { Item, Layout, Summary, Tile } from "./messages";
import { type Ask, Pattern, type Spot, type Window } from "./pattern";
import { expectedIndex, readIndex } from "./typed";

const HINT = "Point at an entry or a slot. Click to go to it.";

const product = (sizes: number[]): number => sizes.reduce((a, b) => a * b, 1);

function unravel(flat: number, shape: number[]): number[] {
  return shape.map((size, axis) => Math.floor(flat / product(shape.slice(axis + 1))) % (size || 1));
}

const ravel = (index: number[], shape: number[]): number =>
  index.reduce((flat, at, axis) => flat * shape[axis] + at, 0);

const tuple = (index: number[]) => `(${index.join(", ")})`;

/** An entry, slot or pointer that is hovered or pinned, and what each pane lights for it. */
interface Focus {
  text: string;
  window: Window | null;
  pointer?: number;
  slot?: number;
  index?: number[];
  has?(slot: number): boolean;
}

/** The widget's `selection`: what is pinned, as Python sees it. */
export interface Pinned {
  label: string;
  slot: number;
  index: number[];
}

export class LayoutView {
  readonly el: HTMLElement;
  onPin = (_pinned: Partial<Pinned>) => {};
  private readonly pattern: Pattern;
  private readonly slots: List;
  private readonly pointers?: List;
  private readonly batch: HTMLInputElement[];
  private readonly status = el("span", "kx-status");
  private readonly findings = el("div", "kx-findings");
  private readonly charts = el("div", "kx-charts", el("span", "kx-dim", "Validating…"));
  private readonly ask: Ask;
  private pinned: Focus | null = null;
  private pointed: Focus | null = null;
  private wanted?: number; // the slot whose page is awaited, unless something is pinned meanwhile

  constructor(
    private readonly layout: Layout,
    requests: Requests,
    /** What each of its requests starts with. */
    path: Path,
    ...tools: HTMLElement[]
  ) {
    // A failed request stops whatever made it, and says why.
    this.ask = async <T>(...want: Path) => {
      const say = (step: string) => this.pattern.say(step === "Starting" ? "" : `${step}…`);
      try {
        return await requests.ask<T>([...path, ...want], say).answer;
      } catch (error) {
        const { message } = error as Error;
        this.status.replaceChildren(el("span", "kx-alarm", message));
        throw message;
      } finally {
        this.pattern.say("");
      }
    };
    const { slot_shape, pointers } = layout;
    this.pattern = new Pattern(layout, this.ask);
    this.slots = new List(
      ["slot", ...layout.buffers],
      product(slot_shape),
      (at) => unravel(at, slot_shape).join(", "),
      (page) => this.ask("slots", page),
    );
    if (pointers) {
      const shape = [...layout.planes, pointers.each];
      this.pointers = new List(
        [layout.planes.length ? `batch, ${pointers.line}` : pointers.line, pointers.name],
        pointers.count,
        (at) => unravel(at, shape).join(", "),
        (page) => this.ask("pointers", page),
      );
    }
    this.batch = layout.planes.map((size, axis) => this.batchInput(size, axis));
    const title = el("span", "kx-heading", el("b", "", layout.label), " ", layout.heading);
    const batch = this.batch.length > 0 && el("label", "", "batch", ...this.batch);
    const buffers = el("div", "kx-buffers", this.pointers?.el, this.slots.el);
    this.el = el(
      "div",
      "kx-sparse",
      el(
        "div",
        "kx-toolbar kx-sparse-header",
        title,
        batch,
        this.goTo(),
        ...this.pattern.controls(),
        ...tools,
      ),
      layout.note && el("div", "kx-file-note kx-dim", layout.note),
      this.findings,
      el("div", "kx-sparse-body", this.pattern.el, buffers),
      el("div", "kx-legend", this.pattern.scale, ...legend()),
      el("div", "kx-footer", this.status),
      this.charts,
    );
    this.el.onkeydown = (event) => {
      if (event.key === "Escape") this.pin(null);
    };
    this.link();
    this.paint();
    if (layout.summary) this.summarise(layout.summary);
  }

  summarise({ charts, times, findings, slots, pointers }: Summary): void {
    this.charts.replaceChildren(...charts.map(chart));
    // The times go beside the last chart, which has the same formats' bytes.
    const bytes = this.charts.lastElementChild as HTMLElement;
    if (times) this.charts.append(el("div", "kx-by-format", bytes, table(times)));
    this.findings.replaceChildren(...findings.map((f) => finding(f, (at) => this.goToSlot(at))));
    this.slots.start(slots);
    this.pointers?.start(pointers);
  }

  /** Pins what was chosen elsewhere, without calling `onPin`. */
  follow({ slot }: Partial<Pinned>): void {
    if (slot === undefined) this.pin(null, false);
    else this.goToSlot(slot, false);
  }

  dispose(): void {
    this.pattern.dispose();
  }

  private link(): void {
    const { pattern, slots, pointers } = this;
    let asking = false;
    let latest: Spot | null = null;
    pattern.onPoint = async (spot) => {
      latest = spot;
      this.point(spot && this.ofSpot(spot));
      if (spot?.cell && !this.pinned) this.reveal(spot.cell.slots[0], this.pointed);
      // A tile with too many entries to list still shows single ones: ask for the one pointed at.
      if (asking || !spot?.count || spot.cell) return;
      const [, top, bottom, left, right] = spot.window;
      if (bottom - top > 1 || right - left > 1) return;
      asking = true;
      const tile = await this.ask<Tile>("tile", ...spot.window).finally(() => {
        asking = false;
      });
      pattern.onPoint(latest === spot && tile.cells ? { ...spot, cell: tile.cells[0] } : latest);
    };
    pattern.onClick = async (spot, around) => {
      if (!spot.cell) {
        const slot = await this.ask<number | null>("nearest", ...around);
        return slot === null ? this.pin(null) : this.goToSlot(slot);
      }
      this.pin(this.ofSpot(spot));
      this.reveal(spot.cell.slots[0], this.pinned);
    };
    slots.onPoint = (at, item) => {
      this.point(item && this.ofSlot(at, item));
      if (!this.pinned) this.reveal(undefined, this.pointed);
    };
    slots.onClick = (at) => this.goToSlot(at);
    if (!pointers) return;
    pointers.onPoint = (at, item) => {
      this.point(item && this.ofPointer(at, item));
      if (!this.pinned) this.reveal(item?.slots?.[0], null);
    };
    pointers.onClick = async (at, item) => {
      this.pin(this.ofPointer(at, item));
      if (!item.slots) return;
      const [first, end] = item.slots;
      slots.reveal(first);
      const place = first < end ? (await slots.get(first))?.place : null;
      this.showPlane(Math.floor(at / (this.layout.pointers?.each ?? 1)), place?.slice(1));
    };
  }

  private async goToSlot(at: number, tell = true): Promise<void> {
    this.wanted = at;
    const item = await this.slots.get(at);
    if (!item || this.wanted !== at) return;
    this.pin(this.ofSlot(at, item), tell);
    this.reveal(at, this.pinned);
    const { slot_shape, batch_axes } = this.layout;
    if (item.place) this.showPlane(item.place[0], item.place.slice(1));
    else if (batch_axes === this.batch.length) {
      this.showPlane(Math.floor(at / product(slot_shape.slice(batch_axes))));
    }
  }

  private showPlane(plane: number, place?: number[]): void {
    for (const [axis, index] of unravel(plane, this.layout.planes).entries()) {
      this.batch[axis].value = `${index}`;
    }
    this.pattern.show(plane, place && [place[0], place[1]]);
  }

  private batchInput(size: number, axis: number): HTMLInputElement {
    const input = Object.assign(el("input"), { type: "number", min: 0, max: size - 1, value: 0 });
    input.title = input.ariaLabel = `Index along axis ${axis}, of ${number(size)}`;
    input.style.width = `${`${size}`.length + 6}ch`;
    input.onchange = () => this.showPlane(this.pattern.plane);
    input.oninput = () => {
      const { planes } = this.layout;
      const index = this.batch.map(({ value }, i) => clamp(Math.floor(+value), 0, planes[i] - 1));
      this.pattern.show(ravel(index, planes));
      this.scrollToBatch(index);
    };
    return input;
  }

  private scrollToBatch(index: number[]): void {
    const { planes, batch_axes, slot_shape, pointers } = this.layout;
    const stored = index.slice(0, batch_axes);
    const flat = ravel(stored, planes);
    if (stored.length) this.slots.scrollTo(flat * product(slot_shape.slice(stored.length)));
    this.pointers?.scrollTo(flat * (pointers?.each ?? 0));
  }

  private goTo(): HTMLElement {
    const input = Object.assign(el("input", "kx-go"), { placeholder: "row, column" });
    input.title = input.ariaLabel = "Go to a row and column";
    input.oninput = () => input.setCustomValidity("");
    input.onkeydown = async ({ key }) => {
      if (key !== "Enter") return;
      const typed = readIndex(input.value, this.layout);
      if (!typed) {
        input.setCustomValidity(expectedIndex(this.layout));
        return void input.reportValidity();
      }
      const [batch, row, column] = typed;
      const plane = batch.length ? ravel(batch, this.layout.planes) : this.pattern.plane;
      const window: Window = [plane, row, row + 1, column, column + 1];
      this.showPlane(plane, [row, column]);
      if (batch.length) this.scrollToBatch(batch);
      const slot = await this.ask<number | null>("nearest", ...window);
      if (slot !== null) return this.goToSlot(slot);
      this.pin(this.ofSpot({ window, count: 0 }));
      this.reveal(undefined, this.pinned);
    };
    return input;
  }

  private ofSpot({ window, count: n, cell }: Spot): Focus {
    const [plane, top, bottom, left, right] = window;
    if (bottom - top > 1 || right - left > 1) {
      const range = (from: number, to: number) => `${number(from)} to ${number(to - 1)}`;
      const text = `Rows ${range(top, bottom)}, columns ${range(left, right)}: ${count(n, "slot")}`;
      return { text, window };
    }
    const index = this.index(plane, top, left);
    const at = { window, index, pointer: this.pointerTo(plane, top, left) };
    if (!cell) return { ...at, text: `${tuple(index)}: ${n ? count(n, "slot") : "not stored"}` };
    const slots = `slot${n > 1 ? "s" : ""} ${cell.slots.map((at) => this.slotName(at)).join(", ")}`;
    const more = n > cell.slots.length ? ` and ${number(n - cell.slots.length)} more` : "";
    const states = cell.states.map((state) => WORDS[state]);
    const text = [`${tuple(index)} = ${cell.full}`, slots + more, ...states].join(" · ");
    return { ...at, text, slot: cell.slots[0], has: (slot) => cell.slots.includes(slot) };
  }

  private ofSlot(slot: number, { place, texts, states }: Item): Focus {
    const index = place ? this.index(...place) : undefined;
    const what = index ? `${tuple(index)} = ${texts.at(-1)}` : "no entry";
    return {
      text: [what, `slot ${this.slotName(slot)}`, ...states.map((s) => WORDS[s])].join(" · "),
      window: place ? [place[0], place[1], place[1] + 1, place[2], place[2] + 1] : null,
      pointer: place ? this.pointerTo(...place) : undefined,
      slot,
      index,
      has: (at) => at === slot,
    };
  }

  private ofPointer(pointer: number, { slots, states }: Item): Focus {
    const { pointers, block, by_column, rows, columns } = this.layout;
    const [plane, line] = unravel(pointer, [Infinity, pointers?.each ?? 1]);
    const broken = states.map((state) => ` · ${WORDS[state]}`).join("");
    if (!slots)
      return { text: `The end of the last ${pointers?.line}${broken}`, window: null, pointer };
    const band = [line, line + 1].map((at) => at * block[+by_column]);
    const window = [plane, ...(by_column ? [0, rows, ...band] : [...band, 0, columns])] as Window;
    const from = slots[1] > slots[0] ? `, from ${this.slotName(slots[0])}` : "";
    const text = `${pointers?.line} ${line}: ${count(slots[1] - slots[0], "slot")}${from}${broken}`;
    return { text, window, pointer, has: (at) => slots[0] <= at && at < slots[1] };
  }

  private pointerTo(plane: number, row: number, column: number): number | undefined {
    const { pointers, block, by_column } = this.layout;
    const line = Math.floor((by_column ? column : row) / block[+by_column]);
    return pointers ? plane * pointers.each + line : undefined;
  }

  private index(plane: number, row: number, column: number): number[] {
    const { axes, planes } = this.layout;
    const last = { both: [row, column], row: [row], column: [column], none: [] }[axes];
    return [...unravel(plane, planes), ...last];
  }

  private slotName(slot: number): string {
    return `[${unravel(slot, this.layout.slot_shape).join(", ")}]`;
  }

  private reveal(slot: number | undefined, focus: Focus | null): void {
    if (slot !== undefined) this.slots.reveal(slot);
    if (focus?.pointer !== undefined) this.pointers?.reveal(focus.pointer);
  }

  private point(focus: Focus | null): void {
    this.pointed = focus;
    this.paint();
  }

  private pin(focus: Focus | null, tell = true): void {
    [this.pinned, this.pointed, this.wanted] = [focus, null, undefined];
    this.paint();
    if (tell) this.onPin(focus ? { label: focus.text, slot: focus.slot, index: focus.index } : {});
  }

  private paint(): void {
    const { pinned, pointed } = this;
    const marks = (test: (focus: Focus, at: number) => boolean | undefined) => ({
      "kx-pinned-row": (at: number) => Boolean(pinned && test(pinned, at)),
      "kx-pointed-row": (at: number) => Boolean(pointed && test(pointed, at)),
    });
    this.pattern.mark(pinned?.window ?? null, pointed?.window ?? null);
    this.slots.mark(marks((focus, at) => focus.has?.(at)));
    this.pointers?.mark(marks((focus, at) => focus.pointer === at));
    const focus = pointed ?? pinned;
    this.status.replaceChildren(focus ? el("b", "", focus.text) : HINT);
  }
}
