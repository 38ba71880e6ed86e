// Which part of the matrix the canvas shows. Cells stay square unless a side would be a sliver.

import { clamp } from "../format";

export const SIDE = 400; // pixels
const LARGEST = 64; // pixels of a cell
const THINNEST = 48; // pixels of a whole side

/** In each of a Camera's pairs, index 0 is vertical and index 1 is horizontal. */
export type Pair = [number, number];

export class Camera {
  /** The canvas's size, which is less than SIDE only for a matrix that can never fill it. */
  readonly size: Pair;
  private readonly least: number;
  private unit: number;
  private corner: Pair = [0, 0];

  constructor(private readonly shape: Pair) {
    this.unit = this.least = Math.min(LARGEST, SIDE / Math.max(1, ...shape));
    this.size = this.pair((axis) => clamp(shape[axis] * LARGEST, THINNEST, SIDE));
  }

  /** Pixels for one row or column. */
  scale(axis: number): number {
    return Math.max(this.unit, THINNEST / Math.max(1, this.shape[axis]));
  }

  pixel(axis: number, index: number): number {
    return (index - this.corner[axis]) * this.scale(axis);
  }

  index(axis: number, pixel: number): number {
    return this.corner[axis] + pixel / this.scale(axis);
  }

  /** The first row or column in view, and the one past the last. */
  span(axis: number): Pair {
    const end = Math.min(this.shape[axis], Math.ceil(this.index(axis, this.size[axis])));
    return [Math.floor(this.corner[axis]), end];
  }

  zoom(by: number, about: Pair = this.pair((axis) => this.size[axis] / 2)): void {
    const fixed = this.pair((axis) => this.index(axis, about[axis]));
    this.unit = clamp(this.unit * by, this.least, LARGEST);
    this.moveTo((axis) => fixed[axis] - about[axis] / this.scale(axis));
  }

  pan(pixels: Pair): void {
    this.moveTo((axis) => this.index(axis, pixels[axis]));
  }

  /** Zooms in until values can be read. It stays still if that place is already readable. */
  show(place: Pair): void {
    const seen = [0, 1].every((axis) => {
      const pixel = this.pixel(axis, place[axis] + 0.5);
      return pixel > 0 && pixel < this.size[axis];
    });
    if (seen && this.unit >= 24) return;
    this.unit = Math.max(this.unit, 40);
    this.moveTo((axis) => Math.round(place[axis] + 0.5 - this.size[axis] / 2 / this.scale(axis)));
  }

  private moveTo(corner: (axis: number) => number): void {
    const last = (axis: number) => this.shape[axis] - this.size[axis] / this.scale(axis);
    this.corner = this.pair((axis) => clamp(corner(axis), 0, Math.max(0, last(axis))));
  }

  private pair(of: (axis: number) => number): Pair {
    return [of(0), of(1)];
  }
}
