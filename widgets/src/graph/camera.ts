// Pan and zoom. The plain wheel is left to the notebook until the graph has the focus.

import { clamp } from "../format";
import type { Point, Rect, Size } from "./layout";
import { LEGIBLE, READABLE } from "./picture";

const HEADROOM = 40; // a short graph stays near the cell's own lines
const SWITCH = { width: 190, height: 28 }; // it floats over the top left corner
const SLIP = 4; // pixels that a click may move

export class Camera {
  /** Whether the user has taken over; until then the view follows the pane's size. */
  moved = false;
  private at = { x: 0, y: 0, k: 1 };
  private readonly pointers = new Map<number, Point>();
  private dragged = 0;

  constructor(
    private readonly viewport: HTMLElement,
    private readonly world: HTMLElement,
  ) {
    viewport.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    viewport.onpointerdown = (event) => {
      if (event.isPrimary) this.pointers.clear();
      if (!event.button) this.pointers.set(event.pointerId, this.local(event));
      this.dragged = 0;
    };
    viewport.onpointermove = (event) => this.drag(event);
    viewport.onpointerup = viewport.onpointercancel = (event) => {
      this.pointers.delete(event.pointerId);
    };
  }

  /** Shows all of the world if it stays readable, and otherwise the part around `start`. */
  open(world: Size, start: Rect): void {
    const { clientWidth: width, clientHeight: height } = this.viewport;
    const inset = this.inset(world);
    const whole = this.scaleToFit(world);
    const k = whole < READABLE ? LEGIBLE : whole;
    const spare = width - world.width * k;
    const showing = width * 0.9 - (start.x + start.width) * k;
    const x = spare >= 0 ? spare / 2 : clamp(showing, spare, 0);
    this.set(x, inset + clamp((height - inset - world.height * k) / 2, 0, HEADROOM), k);
    this.viewport.classList.toggle("kx-cropped", k > whole);
  }

  fit(world: Size): void {
    const { clientWidth: width, clientHeight: height } = this.viewport;
    const k = this.scaleToFit(world);
    this.set((width - world.width * k) / 2, (height + this.inset(world) - world.height * k) / 2, k);
    this.moved = true;
  }

  /** The room to leave above a world that is wide enough to reach under the switch. */
  inset({ width }: Size): number {
    return this.viewport.clientWidth - width < 2 * SWITCH.width ? SWITCH.height : 0;
  }

  scaleToFit(world: Size, height = this.viewport.clientHeight): number {
    const tall = (height - this.inset(world)) / world.height;
    return Math.min(1, this.viewport.clientWidth / world.width, tall);
  }

  scaleBy(factor: number, about?: Point): void {
    const { x, y, k } = this.at;
    const { clientWidth, clientHeight } = this.viewport;
    const fixed = about ?? { x: clientWidth / 2, y: clientHeight / 2 };
    const by = clamp(k * factor, 0.03, 3) / k;
    this.set(fixed.x + (x - fixed.x) * by, fixed.y + (y - fixed.y) * by, k * by);
    this.moved = true;
  }

  /** Keeps a point still on screen while the layout moves it. */
  follow(before: Point, after: Point): void {
    this.pan((before.x - after.x) * this.at.k, (before.y - after.y) * this.at.k);
  }

  /** Pans as little as brings a rectangle into view, or its top if it is too tall. */
  reveal(rect: Rect, margin: number): void {
    const { x, y, k } = this.at;
    const shift = (start: number, size: number, room: number, lead = margin) =>
      Math.max(lead - start, Math.min(0, room - margin - start - size));
    const { clientWidth: width, clientHeight: height } = this.viewport;
    const tooWide = rect.width * k > width - 2 * margin;
    const dx = tooWide ? 0 : shift(x + rect.x * k, rect.width * k, width);
    const covered = x + rect.x * k + dx < SWITCH.width ? SWITCH.height : 0;
    const dy = shift(y + rect.y * k, rect.height * k, height, margin + covered);
    if (dx || dy) this.pan(dx, dy);
  }

  pan(dx: number, dy: number): void {
    this.set(this.at.x + dx, this.at.y + dy, this.at.k);
    this.moved = true;
  }

  private local({ clientX, clientY }: MouseEvent): Point {
    const { left, top } = this.viewport.getBoundingClientRect();
    return { x: clientX - left, y: clientY - top };
  }

  /** One pointer pans, and two pinch. */
  private drag(event: PointerEvent): void {
    const before = this.pointers.get(event.pointerId);
    if (!before || !event.buttons) return;
    const now = this.local(event);
    const apart = (a: Point, b: Point) => Math.hypot(a.x - b.x, a.y - b.y);
    this.dragged = Math.max(this.dragged, apart(before, now));
    if (this.dragged <= SLIP) return;
    this.viewport.setPointerCapture(event.pointerId); // so that the click isn't a box's
    const other = [...this.pointers.values()].find((point) => point !== before);
    if (other) this.scaleBy(apart(now, other) / apart(before, other) || 1, other);
    else this.pan(now.x - before.x, now.y - before.y);
    this.pointers.set(event.pointerId, now);
  }

  private wheel(event: WheelEvent): void {
    const zooms = event.ctrlKey || event.metaKey;
    if (!zooms && !this.viewport.contains(document.activeElement)) return;
    event.preventDefault();
    const pixels = event.deltaMode ? 18 : 1;
    if (zooms) this.scaleBy(2 ** clamp(-event.deltaY / 60, -0.3, 0.3), this.local(event));
    else this.pan(-event.deltaX * pixels, -event.deltaY * pixels);
  }

  private set(x: number, y: number, k: number): void {
    this.at = { x, y, k };
    this.viewport.classList.remove("kx-cropped");
    this.world.style.transform = `translate(${Math.round(x)}px, ${Math.round(y)}px) scale(${k})`;
  }
}
