// Draws the arrows of a laid-out graph, and writes each one's shape or bytes where there is room.

import { svg } from "../dom";
import { bytes, size, value } from "../format";
import { measure } from "./boxes";
import type { Layout, Point, Rect } from "./layout";
import { isGroup, launchCount, launchOf } from "./members";
import type { Arrow, Box, Scene } from "./scene";

const HEAD = 5;

/** One group for each arrow. */
export function drawArrows(scene: Scene, layout: Layout, font: string): SVGElement[] {
  const rects = new Map(scene.boxes.map((box, i) => [box, layout.boxes[i]]));
  const edges = layout.frames
    .filter((_, i) => scene.frames[i].group.kind !== "passes")
    .map((frame) => ({ ...frame, height: 18 }));
  const taken = [...layout.boxes, ...edges];
  const strokes = layout.arrows.flatMap((to) => to?.slice(1).map((p, i) => span(to[i], p)) ?? []);
  for (const { x, y, width, height } of layout.frames) {
    strokes.push({ x, y, width: 0, height }, { x: x + width, y, width: 0, height });
  }
  const written: { from: Box; text: string; reader: unknown }[] = [];
  const launching = scene.boxes.some(({ member }) => launchOf(member) ?? launchCount(member));

  return scene.arrows.map((arrow, i) => {
    const route = layout.arrows[i];
    const traffic = launching && crossesKernels(arrow) ? total(arrow) : "";
    const text = traffic || label(arrow);
    const ends = [rects.get(arrow.from), rects.get(arrow.to)] as [Rect, Rect];
    const group = route ? wire(route) : arc(...ends, text);
    group.classList.toggle("kx-borrowed", arrow.borrowed);
    if (!route) return group;
    group.classList.toggle("kx-traffic", Boolean(traffic));
    group.classList.toggle("kx-order", !arrow.values.size);
    // Bytes are written once for each kernel that reads them, and a shape once in all.
    const reader = traffic ? (launchOf(arrow.to.member) ?? arrow.to) : null;
    const repeated = written.some(
      (w) => w.from === arrow.from && w.text === text && w.reader === reader,
    );
    const typed = !isGroup(arrow.from.member) && arrow.from.member.terminal;
    if (!text || repeated || (typed && !traffic)) return group;

    const width = measure(text, `10px ${font}`);
    const free = (obstacles: Rect[]) => (spot: Rect) => !obstacles.some((o) => intersect(spot, o));
    const spots = route
      .slice(1)
      .map((point, n) => span(route[n], point))
      .filter(({ height }) => height >= 12)
      .slice(0, 6)
      .flatMap((leg) => {
        const y = leg.y + leg.height / 2 - 5;
        return [leg.x + leg.width + 6, leg.x - 6 - width].map((x) => ({ x, y, width, height: 10 }));
      })
      .filter(free(taken));
    // Bytes are the point of a kernel graph, so they are written even across a line.
    const spot = spots.find(free(strokes)) ?? (traffic ? spots[0] : undefined);
    if (spot) {
      taken.push(spot);
      written.push({ from: arrow.from, text, reader });
      group.appendChild(svg("text", { x: spot.x, y: spot.y + 8.5 })).textContent = text;
    }
    return group;
  });
}

/** Straight down or up, with an S wherever it moves sideways. */
function wire(route: Point[]): SVGElement {
  const { x, y } = route[route.length - 1];
  const neck = y - Math.sign(y - route[0].y) * HEAD;
  const points = route.map((p) => (Math.abs(p.y - y) < HEAD ? { x: p.x, y: neck } : p));
  const legs = points.slice(1).map((b, i) => {
    const a = points[i];
    const middle = (a.y + b.y) / 2;
    return a.x === b.x ? `V${b.y}` : `C${a.x},${middle} ${b.x},${middle} ${b.x},${b.y}`;
  });
  const group = svg("g", { class: "kx-arrow" });
  group.append(
    svg("path", { d: `M${route[0].x},${route[0].y}${legs.join("")}` }),
    svg("polygon", { points: `${x},${y} ${x - 3},${neck} ${x + 3},${neck}` }),
  );
  return group;
}

/** From side to side: across to another pass, or out and back. A longer arc swings wider. */
function arc(from: Rect, to: Rect, text: string): SVGElement {
  const across = to.x > from.x + from.width + 20;
  const a = { x: from.x + from.width, y: from.y + from.height / 2 };
  const b = { x: across ? to.x : to.x + to.width + 2, y: to.y + to.height / 2 };
  const out = Math.max(a.x, b.x) + Math.min(64, 18 + Math.abs(b.y - a.y) / 10);
  const swing = across ? (a.x + b.x) / 2 : out;
  const neck = b.x + (across ? -HEAD : HEAD);
  const group = svg("g", { class: "kx-arrow kx-arc" });
  group.append(
    svg("path", { d: `M${a.x},${a.y}C${swing},${a.y} ${swing},${b.y} ${neck},${b.y}` }),
    svg("polygon", { points: `${b.x},${b.y} ${neck},${b.y - 3} ${neck},${b.y + 3}` }),
  );
  const apex = { x: (a.x + neck) / 8 + swing * 0.75 + 4, y: (a.y + b.y) / 2 + 3 };
  if (text) group.appendChild(svg("text", apex)).textContent = text;
  return group;
}

/** Whether its values go through memory, into or out of a kernel. */
function crossesKernels({ from, to }: Arrow): boolean {
  const holdsKernels = launchCount(from.member) + launchCount(to.member) > 0;
  return holdsKernels || launchOf(from.member) !== launchOf(to.member);
}

function total({ values }: Arrow): string {
  const sizes = [...values.values()].map((type) => (type ? size(type) : null));
  return sizes.includes(null) ? "" : bytes(sizes.reduce((a: number, b) => a + (b ?? 0), 0));
}

/** An arrow between folded groups can carry many values; it is labelled if they are alike. */
function label({ values, borrowed }: Arrow): string {
  const types = new Set([...values.values()].map((type) => (type ? value(type) : "")));
  const [only] = types;
  if (types.size > 1 || !only) return "";
  return values.size > 1 && !borrowed ? `${values.size} × ${only}` : only;
}

function span(a: Point, b: Point): Rect {
  const [x, y] = [Math.min(a.x, b.x), Math.min(a.y, b.y)];
  return { x, y, width: Math.abs(a.x - b.x), height: Math.abs(a.y - b.y) };
}

function intersect(a: Rect, b: Rect): boolean {
  return a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
}
