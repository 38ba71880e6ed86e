// The pattern: a canvas that zooms and pans, and fetches the tile for what it shows.

import { button, el } from "../dom";
import { number } from "../format";
import { Camera, type Pair } from "./camera";
import { CELLS, type Cell, CLOSE, type Layout, type Tile } from "./messages";
import { atLeast, box, densityOf, paintCells, paintDensity, paintGrid } from "./paint";

export type Window = [plane: number, top: number, bottom: number, left: number, right: number];
export type Ask = <T>(...want: (string | number)[]) => Promise<T>;

const KEYS: Record<string, Pair> = {
  ArrowUp: [-80, 0],
  ArrowDown: [80, 0],
  ArrowLeft: [0, -80],
  ArrowRight: [0, 80],
};

/** What is under the pointer: an entry, or a cell of the density map. */
export interface Spot {
  window: Window;
  count: number;
  cell?: Cell;
}

export class Pattern {
  readonly el: HTMLElement;
  readonly scale = el("span", "kx-key");
  plane = 0;
  onPoint = (_spot: Spot | null) => {};
  /** This is also given a window around the click, as nobody can hit one pixel. */
  onClick = (_spot: Spot, _around: Window) => {};
  private readonly camera: Camera;
  private readonly canvas = el("canvas");
  private readonly ticks = [el("div", "kx-ticks kx-down"), el("div", "kx-ticks kx-across")];
  private readonly theme = new MutationObserver(() => this.paint());
  // Its colours are known only in the page, which a long notebook's cells join as they scroll in.
  private readonly shown = new ResizeObserver(() => requestAnimationFrame(() => this.paint()));
  private readonly news = el("div", "kx-pattern-news");
  private tile: Tile;
  private marks: (Window | null)[] = [];
  private fetching = false;

  constructor(
    private readonly layout: Layout,
    private readonly ask: Ask,
  ) {
    this.tile = layout.tile;
    this.camera = new Camera([layout.rows, layout.columns]);
    const [height, width] = this.camera.size;
    Object.assign(this.canvas.style, { width: `${width}px`, height: `${height}px` });
    Object.assign(this.canvas, { tabIndex: 0, ariaLabel: "The pattern" });
    this.el = el("div", "kx-pattern", this.ticks[1], this.ticks[0], this.canvas, this.news);
    this.news.role = "status";
    this.listen();
    this.theme.observe(document.body, { attributes: true });
    this.shown.observe(this.canvas);
  }

  controls(): HTMLElement[] {
    return [
      button("+", () => this.zoom(2), "Zoom in (Ctrl and the wheel)"),
      button("−", () => this.zoom(0.5), "Zoom out"),
      button("Fit", () => this.zoom(0)),
    ];
  }

  show(plane: number, place?: Pair): void {
    this.plane = plane;
    if (place) this.camera.show(place);
    this.moved();
  }

  /** What is pinned, and what is pointed at. */
  mark(...marks: (Window | null)[]): void {
    this.marks = marks;
    this.paint();
  }

  /** Says over the picture what it is waiting for. */
  say(news: string): void {
    this.news.textContent = news;
  }

  dispose(): void {
    this.theme.disconnect();
    this.shown.disconnect();
  }

  private listen(): void {
    const { canvas, camera } = this;
    const at = (event: MouseEvent): Pair => [event.offsetY, event.offsetX];
    let [last, travelled]: [Pair, number] = [[0, 0], 0];
    canvas.onpointerdown = (event) => {
      [last, travelled] = [at(event), 0];
      if (!event.button) canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) return this.onPoint(this.spot(at(event)));
      const by: Pair = [last[0] - event.offsetY, last[1] - event.offsetX];
      [last, travelled] = [at(event), travelled + Math.hypot(...by)];
      camera.pan(by);
      this.moved();
    };
    canvas.onpointerleave = () => this.onPoint(null);
    canvas.onclick = (event) => {
      const spot = travelled < 4 && this.spot(at(event));
      const around = at(event).flatMap((pixel, axis) => [
        Math.max(0, Math.floor(camera.index(axis, pixel - 6))),
        Math.floor(camera.index(axis, pixel + 6)) + 1,
      ]);
      if (spot) this.onClick(spot, [this.plane, ...around] as Window);
    };
    const wheel = (event: WheelEvent) => {
      if (!(event.ctrlKey || event.metaKey)) return; // else the notebook scrolls
      event.preventDefault();
      this.zoom(2 ** Math.max(-1, Math.min(1, -event.deltaY / 100)), at(event));
    };
    canvas.addEventListener("wheel", wheel, { passive: false });
    canvas.onkeydown = (event) => {
      const by = { "+": 2, "=": 2, "-": 0.5, "0": 0 }[event.key];
      if (by !== undefined) camera.zoom(by);
      else if (event.key in KEYS) camera.pan(KEYS[event.key]);
      else return;
      event.preventDefault();
      this.moved();
    };
  }

  private zoom(by: number, about?: Pair): void {
    this.camera.zoom(by, about);
    this.moved();
  }

  private spot(pixel: Pair): Spot | null {
    const { tile, layout, plane } = this;
    const [row, column] = pixel.map((at, axis) => Math.floor(this.camera.index(axis, at)));
    const [height, width] = tile.cell;
    const [y, x] = [
      Math.floor((row - tile.top) / height),
      Math.floor((column - tile.left) / width),
    ];
    const inTile = y >= 0 && x >= 0 && y < tile.shape[0] && x < tile.shape[1];
    if (!inTile || tile.plane !== plane || row >= layout.rows || column >= layout.columns)
      return null;
    const [top, left] = [tile.top + y * height, tile.left + x * width];
    const [bottom, right] = [
      Math.min(layout.rows, top + height),
      Math.min(layout.columns, left + width),
    ];
    const cell = tile.cells?.find((each) => each.row === row && each.column === column);
    return {
      window: [plane, top, bottom, left, right],
      count: tile.counts[y * tile.shape[1] + x],
      cell,
    };
  }

  /** Fetches the tile for the latest view, with one request at a time. */
  private async moved(): Promise<void> {
    this.paint();
    if (this.fetching) return;
    this.fetching = true;
    this.el.ariaBusy = "true";
    try {
      while (!this.suffices(this.tile)) {
        const window = [this.plane, ...this.camera.span(0), ...this.camera.span(1)];
        const first = this.layout.tile;
        this.tile = this.suffices(first) ? first : await this.ask<Tile>("tile", ...window);
        this.paint();
      }
    } finally {
      this.fetching = false;
      this.el.ariaBusy = "false";
    }
  }

  private suffices({ plane, top, left, cell, shape, cells }: Tile): boolean {
    const spans = [this.camera.span(0), this.camera.span(1)];
    const covers = spans.every(([first, last], axis) => {
      const start = axis ? left : top;
      const fine = cell[axis] === 1 || (cell[axis] / 2) * CELLS < last - first;
      return fine && start <= first && last <= start + shape[axis] * cell[axis];
    });
    const close = spans.every(([first, last]) => last - first <= CLOSE);
    return plane === this.plane && covers && (cells !== null || !close);
  }

  private paint(): void {
    const { canvas, camera, tile, layout } = this;
    const pen = canvas.getContext("2d");
    if (!pen) return;
    [canvas.height, canvas.width] = camera.size.map((side) => side * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    const matrix = atLeast(box(camera, 0, 0, layout.rows, layout.columns), 0);
    pen.fillStyle = "#8b949e18";
    pen.fillRect(...matrix);
    pen.save();
    pen.clip(new Path2D(`M0 0H${matrix[0] + matrix[2]}V${matrix[1] + matrix[3]}H0z`));
    const ink = getComputedStyle(canvas).color;
    paintGrid(pen, camera, [1, 1], "#8b949e22");
    if (tile.plane === this.plane) {
      if (tile.cells) paintCells(pen, camera, tile.cells, ink);
      else {
        // Magnified while a finer tile is awaited, one entry would look like a block of them.
        const isCoarse = tile.cell.some((side, axis) => side > 1 && side * camera.scale(axis) > 24);
        pen.globalAlpha = isCoarse ? 0.12 : 1;
        paintDensity(pen, camera, tile);
        pen.globalAlpha = 1;
      }
    }
    if (layout.block.some((side) => side > 1)) paintGrid(pen, camera, layout.block, "#8b949e");
    pen.restore();
    for (const [order, mark] of this.marks.entries()) {
      if (mark?.[0] !== this.plane) continue;
      const [, top, bottom, left, right] = mark;
      const [x, y, width, height] = atLeast(box(camera, top, left, bottom - top, right - left), 9);
      pen.strokeStyle = ink;
      pen.lineWidth = order ? 1 : 2;
      pen.strokeRect(x + 1, y + 1, width - 2, height - 2);
    }
    this.label();
  }

  private label(): void {
    const { camera, tile } = this;
    for (const [axis, ruler] of this.ticks.entries()) {
      const [first, last] = camera.span(axis);
      const room = axis ? 14 + 7 * number(last).length : 34;
      const least = Math.max(1, room / camera.scale(axis));
      const decade = 10 ** Math.floor(Math.log10(least));
      const step = decade * ([1, 2, 5].find((n) => n * decade >= least) ?? 10);
      ruler.replaceChildren();
      for (let at = Math.ceil(first / step) * step; at < last; at += step) {
        const [tick, pixel] = [el("span", "", number(at)), camera.pixel(axis, at + 0.5)];
        tick.style[axis ? "left" : "top"] = `${pixel}px`;
        if (pixel >= 0 && pixel <= camera.size[axis]) ruler.append(tick);
      }
    }
    this.ticks[0].style.width = `${number(this.layout.rows).length * 0.9 + 1}ch`;
    const cell = tile.cell.map(number).join(" × ");
    const most = number(densityOf(tile).most);
    this.scale.replaceChildren(
      ...(tile.cells
        ? this.layout.signed
          ? ["−", el("i", "kx-signs"), "+ value"]
          : [el("i", "kx-one"), "darker is larger"]
        : most === "1"
          ? [el("i", "kx-one"), `an entry in a cell of ${cell}`]
          : ["1", el("i", "kx-scale"), `${most} in a cell of ${cell}`]),
    );
  }
}
