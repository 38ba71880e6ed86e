// Draws the arrows of a laid-out graph, and writes each one's shape where there is room.

import { svg } from "../dom";
import { value } from "../format";
import { measure } from "./boxes";
import type { Layout, Point, Rect } from "./layout";
import type { Arrow, Box, Scene } from "./scene";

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
  const written = new Map<Box, Set<string>>();
  return scene.arrows.map((arrow, i) => {
    const bends = layout.arrows[i];
    const start = port(rects.get(arrow.from) as Rect, bends[0]);
    const tip = port(rects.get(arrow.to) as Rect, bends[bends.length - 1]);
    const down = tip.y > start.y ? 1 : -1;
    const neck = { x: tip.x, y: tip.y - down * HEAD };
    const group = svg("g", { class: "kx-arrow" });
    group.append(
      svg("path", { d: spline([start, ...bends, { ...neck, y: neck.y - down * 2 }, neck]) }),
      svg("polygon", { points: `${tip.x},${tip.y} ${tip.x - 3},${neck.y} ${tip.x + 3},${neck.y}` }),
    );

    const text = label(arrow);
    const said = written.get(arrow.from) ?? new Set();
    if (!text || said.has(text) || !labelled(arrow.from)) return group;
    const width = measure(text, `10px ${font}`);
    const spot = [{ x: (start.x + bends[0].x) / 2, y: start.y + down * 9 }, ...bends]
      .flatMap(({ x, y }) =>
        [x + 6, x - 6 - width].map((x) => ({ x, y: y - 5, width, height: 10 })),
      )
      .find((candidate) => !taken.some((other) => intersect(candidate, other)));
    if (spot) {
      taken.push(spot);
      written.set(arrow.from, said.add(text));
      group.appendChild(svg("text", { x: spot.x, y: spot.y + 8.5 })).textContent = text;
    }
    return group;
  });
}

function label({ values }: Arrow): string {
  const [first] = values.values();
  return values.size > 1 ? `${values.size} values` : first ? value(first) : "";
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
