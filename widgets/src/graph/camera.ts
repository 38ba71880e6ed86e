// Pan and zoom. The plain wheel is left to the notebook until the explorer has the focus.

import { select } from "d3-selection";
import { zoom, zoomIdentity, zoomTransform } from "d3-zoom";
import type { Point, Rect } from "./layout";

const READABLE = 0.72; // a graph that needs a smaller scale opens at its top instead of whole
const PARTIAL = 0.85;

export class Camera {
  /** Whether the user has taken over; until then the view follows the pane's size. */
  moved = false;
  private readonly behaviour = zoom<HTMLElement, unknown>().scaleExtent([0.03, 3]).clickDistance(4);
  private readonly selection;

  constructor(
    private readonly viewport: HTMLElement,
    world: HTMLElement,
  ) {
    this.selection = select(viewport);
    this.behaviour
      .filter((event) => (event.type === "wheel" ? event.ctrlKey || event.metaKey : !event.button))
      .wheelDelta((event) => Math.max(-0.3, Math.min(0.3, -event.deltaY / 60)))
      .on("zoom", ({ transform: { x, y, k }, sourceEvent }) => {
        world.style.transform = `translate(${Math.round(x)}px, ${Math.round(y)}px) scale(${k})`;
        this.moved ||= Boolean(sourceEvent);
      });
    this.selection.call(this.behaviour).on("dblclick.zoom", null);
    viewport.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    viewport.onkeydown = (event) => {
      const dx = { ArrowLeft: 60, ArrowRight: -60 }[event.key] ?? 0;
      const dy = { ArrowUp: 60, ArrowDown: -60 }[event.key] ?? 0;
      if (!dx && !dy) return;
      event.preventDefault();
      this.pan(dx, dy);
    };
  }

  /** Shows all of the world if it stays readable, and otherwise the part around `start`. */
  open(world: Rect, start: Rect): void {
    const { clientWidth: width, clientHeight: height } = this.viewport;
    const whole = this.scaleToFit(world);
    const k = whole < READABLE ? PARTIAL : whole;
    const spare = width - world.width * k;
    const centred = width / 2 - (start.x + start.width / 2) * k;
    const x = spare >= 0 ? spare / 2 : Math.min(0, Math.max(spare, centred));
    this.set(x, Math.max(0, (height - world.height * k) / 2), k);
  }

  fit(world: Rect): void {
    const { clientWidth: width, clientHeight: height } = this.viewport;
    const k = this.scaleToFit(world);
    this.set((width - world.width * k) / 2, (height - world.height * k) / 2, k);
    this.moved = true;
  }

  scaleBy(factor: number): void {
    this.behaviour.scaleBy(this.selection, factor);
    this.moved = true;
  }

  /** Keeps a point still on screen while the layout moves it. */
  follow(before: Point, after: Point): void {
    this.behaviour.translateBy(this.selection, before.x - after.x, before.y - after.y);
    this.moved = true;
  }

  /** Pans as little as brings a rectangle into view, or its top if it is too tall. */
  reveal(rect: Rect, margin: number): void {
    const { x, y, k } = zoomTransform(this.viewport);
    const shift = (start: number, size: number, room: number) =>
      Math.max(margin - start, Math.min(0, room - margin - start - size));
    const { clientWidth: width, clientHeight: height } = this.viewport;
    const tooWide = rect.width * k > width - 2 * margin;
    const dx = tooWide ? 0 : shift(x + rect.x * k, rect.width * k, width);
    const dy = shift(y + rect.y * k, rect.height * k, height);
    if (dx || dy) this.pan(dx, dy);
  }

  private scaleToFit({ width, height }: Rect): number {
    return Math.min(1, this.viewport.clientWidth / width, this.viewport.clientHeight / height);
  }

  private wheel(event: WheelEvent): void {
    if (event.ctrlKey || event.metaKey || document.activeElement !== this.viewport) return;
    event.preventDefault();
    const pixels = event.deltaMode ? 18 : 1;
    this.pan(-event.deltaX * pixels, -event.deltaY * pixels);
  }

  private pan(dx: number, dy: number): void {
    const { x, y, k } = zoomTransform(this.viewport);
    this.set(x + dx, y + dy, k);
    this.moved = true;
  }

  private set(x: number, y: number, k: number): void {
    this.behaviour.transform(this.selection, zoomIdentity.translate(x, y).scale(k));
  }
}
