// Draws the arrows of a laid-out graph, and writes each one's shape or bytes where there is room.

import { svg } from "../dom";
import { bytes, size, value } from "../format";
import { measure } from "./boxes";
import type { Layout, Point, Rect } from "./layout";
import type { Arrow, Box, Scene } from "./scene";
import { launchesIn, launchOf } from "./tree";

const HEAD = 5;

/** One group for each arrow. `labelled` says whether a box leaves its shape to its arrows. */
export function drawArrows(
  scene: Scene,
  layout: Layout,
  font: string,
  labelled: (box: Box) => boolean,
): SVGElement[] {
  const rects = new Map(scene.boxes.map((box, i) => [box, layout.boxes[i]]));
  const taken = [...layout.boxes, ...layout.frames.map((frame) => ({ ...frame, height: 18 }))];
  const routes = scene.arrows.map(({ from, to }, i) => {
    const bends = layout.arrows[i];
    if (!bends) return null;
    const start = port(rects.get(from) as Rect, bends[0]);
    return [start, ...bends, port(rects.get(to) as Rect, bends[bends.length - 1])];
  });
  const strokes = routes.flatMap((route) => route?.slice(1).map((p, i) => span(route[i], p)) ?? []);
  const written: { from: Box; text: string; reader: unknown }[] = [];

  return scene.arrows.map((arrow, i) => {
    const route = routes[i];
    const traffic = crossesKernels(arrow) ? total(arrow) : "";
    if (!route) {
      return arc(rects.get(arrow.from) as Rect, rects.get(arrow.to) as Rect, layout, traffic);
    }
    const group = wire(route);
    group.classList.toggle("kx-traffic", Boolean(traffic));
    group.classList.toggle("kx-order", !arrow.values.size);
    const text = traffic || label(arrow);
    // Bytes are written once for each kernel that reads them, and a shape once in all.
    const reader = traffic ? (launchOf(arrow.to.member) ?? arrow.to) : null;
    const repeated = written.some(
      (w) => w.from === arrow.from && w.text === text && w.reader === reader,
    );
    if (!text || repeated || !(traffic || labelled(arrow.from))) return group;

    const width = measure(text, `10px ${font}`);
    const free = (obstacles: Rect[]) => (spot: Rect) => !obstacles.some((o) => intersect(spot, o));
    const spots = route
      .slice(1, -1)
      .flatMap(({ y }, n) => {
        // To either side of the arrow, without following a long run sideways.
        const near = route.slice(n, n + 3).filter((p) => Math.abs(p.x - route[n].x) < 30);
        const xs = near.map((point) => point.x);
        const sides = [Math.max(...xs) + 6, Math.min(...xs) - 6 - width];
        return sides.map((x) => ({ x, y: y - 6, width, height: 10 }));
      })
      .filter(free(taken));
    const spot = spots.find(free(strokes)) ?? spots[0];
    if (spot) {
      taken.push(spot);
      written.push({ from: arrow.from, text, reader });
      group.appendChild(svg("text", { x: spot.x, y: spot.y + 8.5 })).textContent = text;
    }
    return group;
  });
}

function wire(route: Point[]): SVGElement {
  const { x, y } = route[route.length - 1];
  const down = y > route[0].y ? 1 : -1;
  const neck = y - down * HEAD;
  const group = svg("g", { class: "kx-arrow" });
  group.append(
    svg("path", { d: spline([...route.slice(0, -1), { x, y: neck - down * 2 }, { x, y: neck }]) }),
    svg("polygon", { points: `${x},${y} ${x - 3},${neck} ${x + 3},${neck}` }),
  );
  return group;
}

/** From side to side. A longer arc swings wider, so nested ones don't cross. */
function arc(from: Rect, to: Rect, layout: Layout, text: string): SVGElement {
  const [a, b] = [from, to].map((r) => ({ x: r.x + r.width + 3, y: r.y + r.height / 2 }));
  const swing = Math.max(a.x, b.x) + 24 + (150 * Math.abs(b.y - a.y)) / layout.height;
  const neck = b.x + HEAD;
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
  const holdsKernels = launchesIn(from.member).length + launchesIn(to.member).length > 0;
  return holdsKernels || launchOf(from.member) !== launchOf(to.member);
}

function total({ values }: Arrow): string {
  const sizes = [...values.values()].map((type) => (type ? size(type) : null));
  return sizes.includes(null) ? "" : bytes(sizes.reduce((a: number, b) => a + (b ?? 0), 0));
}

/** An arrow between folded groups can carry many values; it is labelled if they are alike. */
function label({ values }: Arrow): string {
  const types = new Set([...values.values()].map((type) => (type ? value(type) : "")));
  const [only] = types;
  if (types.size > 1 || !only) return "";
  return values.size > 1 ? `${values.size} × ${only}` : only;
}

function span(a: Point, b: Point): Rect {
  const [x, y] = [Math.min(a.x, b.x), Math.min(a.y, b.y)];
  return { x, y, width: Math.abs(a.x - b.x), height: Math.abs(a.y - b.y) };
}

/** Where an arrow meets the top or bottom of a box, leaning towards its next bend. */
function port(box: Rect, towards: Point): Point {
  const middle = box.x + box.width / 2;
  const reach = Math.max(0, box.width / 2 - 10);
  const x = middle + Math.max(-reach, Math.min(reach, (towards.x - middle) * 0.8));
  return { x, y: towards.y > box.y ? box.y + box.height : box.y };
}

/** A quadratic B-spline: it starts and ends on the outer points, and rounds off the others. */
function spline(points: Point[]): string {
  const curves = points.slice(1, -1).map(({ x, y }, i) => {
    const next = points[i + 2];
    return `Q${x},${y} ${(x + next.x) / 2},${(y + next.y) / 2}`;
  });
  const last = points[points.length - 1];
  return `M${points[0].x},${points[0].y}${curves.join("")}L${last.x},${last.y}`;
}

function intersect(a: Rect, b: Rect): boolean {
  return a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
}
