// Draws a tile on the canvas: a density map from afar, and each entry with its value close up.

import type { Camera } from "./camera";
import type { Cell, Tile } from "./messages";

type Pen = CanvasRenderingContext2D;
type Box = [x: number, y: number, width: number, height: number];

// These colours match the matplotlib figure's, and those in sparse.css.
const SCALE = [
  [125, 184, 240],
  [61, 127, 224],
  [122, 79, 214],
  [214, 64, 159],
];
const [POSITIVE, NEGATIVE, NOT_FINITE] = ["61 127 224", "226 98 43", "139 148 158"];
const [DUPLICATE, UNSORTED, ZERO] = ["#a35ee8", "#e69f00", "#8b949e"];
const FEW = 300; // cells, which are then drawn large enough to be found
const images = new WeakMap<Tile, { image: OffscreenCanvas; used: number[]; most: number }>();

export function box(camera: Camera, top: number, left: number, rows = 1, columns = 1): Box {
  const [x, y] = [camera.pixel(1, left), camera.pixel(0, top)];
  return [x, y, columns * camera.scale(1), rows * camera.scale(0)];
}

/** Returns a rectangle, grown until it is visible and cut to a size that a canvas can draw. */
export function atLeast([x, y, width, height]: Box, least: number): Box {
  const side = (from: number, size: number) => {
    const start = Math.max(-9, from - Math.max(0, least - size) / 2);
    return [start, Math.min(2000, from + size + Math.max(0, least - size) / 2) - start];
  };
  const [[left, w], [top, h]] = [side(x, width), side(y, height)];
  return [left, top, w, h];
}

export function densityOf(tile: Tile) {
  let known = images.get(tile);
  if (!known) {
    const [rows, columns] = tile.shape.map((n) => n || 1);
    const [pixels, used] = [new ImageData(columns, rows), [] as number[]];
    const most = tile.counts.reduce((a, b) => Math.max(a, b), 1);
    tile.counts.forEach((count, at) => {
      if (!count) return;
      used.push(at);
      pixels.data.set([...shade(count, most), 255], 4 * at);
    });
    const image = new OffscreenCanvas(columns, rows);
    image.getContext("2d")?.putImageData(pixels, 0, 0);
    known = { image, used, most };
    images.set(tile, known);
  }
  return known;
}

export function paintDensity(pen: Pen, camera: Camera, tile: Tile): void {
  const { image, used, most } = densityOf(tile);
  const { top, left, cell, shape } = tile;
  pen.imageSmoothingEnabled = false;
  pen.drawImage(image, ...box(camera, top, left, shape[0] * cell[0], shape[1] * cell[1]));
  for (const at of used.length < FEW ? used : []) {
    const [row, column] = [Math.floor(at / shape[1]) * cell[0], (at % shape[1]) * cell[1]];
    pen.fillStyle = `rgb(${shade(tile.counts[at], most).join()})`;
    pen.fillRect(...atLeast(box(camera, top + row, left + column, ...cell), 5));
  }
}

export function paintCells(pen: Pen, camera: Camera, cells: Cell[], ink: string): void {
  const largest = cells.reduce((most, { value }) => Math.max(most, Math.abs(value ?? 0)), 0) || 1;
  const side = Math.min(camera.scale(0), camera.scale(1));
  const line = Math.min(2, side / 6);
  pen.textAlign = "center";
  pen.textBaseline = "middle";
  pen.font = `${side < 36 ? 9 : 11}px system-ui, sans-serif`;
  pen.lineWidth = line;
  for (const { row, column, value, states, text } of cells) {
    const [x, y, width, height] = box(camera, row, column);
    const inner: Box = [x + line, y + line, width - 2 * line, height - 2 * line];
    const strength = (side < 24 ? 0.4 : 0.18) + 0.45 * Math.abs((value ?? largest) / largest);
    pen.fillStyle = `rgb(${value === null ? NOT_FINITE : value < 0 ? NEGATIVE : POSITIVE} / ${strength})`;
    if (!states.includes("zero")) pen.fillRect(x + 0.5, y + 0.5, width - 1, height - 1);
    pen.strokeStyle = states.includes("duplicate") ? DUPLICATE : ZERO;
    if (states.includes("zero") || states.includes("duplicate")) pen.strokeRect(...inner);
    if (states.includes("unsorted")) {
      pen.fillStyle = UNSORTED;
      const leg = Math.min(12, side * 0.7);
      pen.fill(new Path2D(`M${x + 0.5} ${y + 0.5}h${leg}l${-leg} ${leg}z`));
    }
    pen.fillStyle = ink;
    const tight = pen.measureText(text).width > width - 4 && !Number.isNaN(Number(text));
    const label = tight && value ? value.toPrecision(2).replace(/^(-?)0\./, "$1.") : text;
    if (side >= 24) pen.fillText(label, x + width / 2, y + height / 2, width - 4);
  }
}

/** Lines between cells or blocks, once there is room for them. */
export function paintGrid(pen: Pen, camera: Camera, step: number[], colour: string): void {
  pen.fillStyle = colour;
  const [height, width] = [0, 1].map((axis) => camera.pixel(axis, camera.span(axis)[1]));
  for (const axis of [0, 1].every((each) => camera.scale(each) * step[each] >= 12) ? [0, 1] : []) {
    const [first, last] = camera.span(axis);
    for (let at = Math.ceil(first / step[axis]) * step[axis]; at < last; at += step[axis]) {
      const pixel = Math.round(camera.pixel(axis, at)) - 0.5;
      if (axis) pen.fillRect(pixel, 0, 1, height);
      else pen.fillRect(0, pixel, width, 1);
    }
  }
}

function shade(count: number, most: number): number[] {
  const at = most > 1 ? Math.sqrt((count - 1) / (most - 1)) * (SCALE.length - 1) : 1;
  const [low, high] = [SCALE[Math.floor(at)], SCALE[Math.ceil(at)]];
  return low.map((channel, i) => channel + (high[i] - channel) * (at % 1));
}
