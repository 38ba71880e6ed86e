// Moves the keyboard's focus between a graph's boxes and titles, by where they are on screen.

import type { Stop } from "./drawing";

export const DIRECTIONS: Record<string, [dx: number, dy: number] | undefined> = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

/** The nearest stop that way, where a step to the side counts for more than one ahead. */
export function neighbour(from: Stop, stops: Stop[], [dx, dy]: [number, number]): Stop | undefined {
  const gap = (a: number, aSize: number, b: number, bSize: number) =>
    Math.max(0, b - a - aSize, a - b - bSize);
  const a = from.grip;
  let [best, least]: [Stop | undefined, number] = [undefined, Infinity];
  for (const stop of stops) {
    const b = stop.grip;
    const [x, y] = [gap(a.x, a.width, b.x, b.width), gap(a.y, a.height, b.y, b.height)];
    const [ahead, aside] = dx ? [x, y] : [y, x];
    const thatWay = ahead > 0 && (b.x - a.x) * dx + (b.y - a.y) * dy > 0;
    if (thatWay && ahead + 3 * aside < least) [best, least] = [stop, ahead + 3 * aside];
  }
  return best;
}
