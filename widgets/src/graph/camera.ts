// Pan and zoom. The plain wheel is the notebook's, unless a focused graph has more to show that way.

import { clamp } from "../format";
import type { Point, Rect, Size } from "./layout";
import { LEGIBLE, READABLE } from "./picture";

const HEADROOM = 40; // a short graph stays near the cell's own lines
const LARGEST = 1.25; // the scale up to which a graph grows into a pane with room to spare
const MARGIN = 12; // the world's edge is blank
const SLIP = 4; // pixels that a click may move

export class Camera {
  /** Whether the user has taken over; until then the view follows the pane's size. */
  moved = false;
  private at = { x: 0, y: 0, k: 1 };
  private readonly pointers = new Map<number, Point>();
  private dragged = 0;
  private size: Size = { width: 0, height: 0 };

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

  /** Takes note of the world's size, whenever it is drawn. */
  resize(size: Size): void {
    this.size = size;
    this.set(this.at.x, this.at.y, this.at.k);
  }

  /** Shows all of the world if it stays readable, and otherwise the part around `start`. */
  open(start: Rect): void {
    const { clientWidth: width, clientHeight: height } = this.viewport;
    const whole = this.scaleToFit(this.size);
    const k = whole < READABLE ? LEGIBLE : whole;
    const [wide, tall] = [width - this.size.width * k, height - this.size.height * k];
    const x = wide >= 0 ? wide / 2 : clamp(width / 2 - (start.x + start.width / 2) * k, wide, 0);
    const showing = Math.max(-start.y * k, height - HEADROOM - (start.y + start.height) * k);
    this.set(x, tall >= 0 ? Math.min(tall / 2, HEADROOM) : clamp(showing, tall, 0), k);
  }

  fit(): void {
    const { clientWidth: width, clientHeight: height } = this.viewport;
    const k = this.scaleToFit(this.size);
    this.set((width - this.size.width * k) / 2, (height - this.size.height * k) / 2, k);
    this.moved = true;
  }

  scaleToFit(world: Size, height = this.viewport.clientHeight): number {
    return Math.min(LARGEST, this.viewport.clientWidth / world.width, height / world.height);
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
    const shift = (start: number, size: number, room: number) =>
      Math.max(margin - start, Math.min(0, room - margin - start - size));
    const { clientWidth: width, clientHeight: height } = this.viewport;
    const tooWide = rect.width * k > width - 2 * margin;
    const dx = tooWide ? 0 : shift(x + rect.x * k, rect.width * k, width);
    const dy = shift(y + rect.y * k, rect.height * k, height);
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
    if (event.ctrlKey || event.metaKey) {
      this.scaleBy(2 ** clamp(-event.deltaY / 60, -0.3, 0.3), this.local(event));
    } else {
      if (!this.viewport.contains(document.activeElement)) return;
      const pixels = event.deltaMode ? 18 : 1;
      const { left, right, top, bottom } = this.unseen();
      const dx = clamp(-event.deltaX * pixels, -right, left);
      const dy = clamp(-event.deltaY * pixels, -bottom, top);
      // A trackpad drifts sideways, which mustn't keep the notebook from scrolling.
      if (!(Math.abs(event.deltaX) > Math.abs(event.deltaY) ? dx : dy)) return;
      this.pan(dx, dy);
    }
    event.preventDefault();
  }

  /** The whole pixels of the world that lie beyond each edge of the pane. */
  private unseen(): Record<"left" | "right" | "top" | "bottom", number> {
    const { x, y, k } = this.at;
    const beyond = (pixels: number) => Math.max(0, Math.floor(pixels));
    return {
      left: beyond(-x),
      right: beyond(x + this.size.width * k - this.viewport.clientWidth),
      top: beyond(-y),
      bottom: beyond(y + this.size.height * k - this.viewport.clientHeight),
    };
  }

  private set(x: number, y: number, k: number): void {
    this.at = { x, y, k };
    const cropped = Object.values(this.unseen()).some((pixels) => pixels > MARGIN * k);
    this.viewport.classList.toggle("kx-cropped", cropped);
    this.world.style.transform = `translate(${Math.round(x)}px, ${Math.round(y)}px) scale(${k})`;
  }
}
