// Runs dagre in a web worker, so that no graph can freeze the notebook.

import { Graph, layout } from "@dagrejs/dagre";
import type { Layout, Point, Rect, Sketch } from "./layout";

const TITLE = 15; // the room that a frame's title needs beyond dagre's own padding
const MARGIN = 14;

function arrange({ boxes, frames, arrows }: Sketch): Layout {
  const graph = new Graph({ compound: true });
  graph.setGraph({ ranksep: 20, nodesep: 18, edgesep: 9, marginx: MARGIN, marginy: MARGIN });
  const add = (id: string, label: object, frame: number) => {
    graph.setNode(id, label);
    if (frame >= 0) graph.setParent(id, `frame ${frame}`);
  };
  for (const [i, { frame }] of frames.entries()) add(`frame ${i}`, {}, frame);
  for (const [i, { width, height, frame }] of boxes.entries()) {
    add(`box ${i}`, { width, height }, frame);
  }
  // Folded groups can depend on each other both ways. Laying out such a pair in program order
  // reads better than dagre's own choice of which arrow to turn round.
  const backward = cycleBreakers(boxes.length, arrows);
  const ends = arrows.map(({ from, to }, i) =>
    (backward.has(i) ? [to, from] : [from, to]).map((box) => `box ${box}`),
  );
  for (const [v, w] of ends) graph.setEdge(v, w, {});
  layout(graph);

  const rect = (id: string): Rect => {
    const { x, y, width, height } = graph.node(id);
    return { x: x - width / 2, y: y - height / 2, width, height };
  };
  // dagre knows nothing of titles, so everything below the top of a frame moves down by one.
  const tops = [...new Set(frames.map((_, i) => Math.round(rect(`frame ${i}`).y)))];
  const lower = (y: number) => y + TITLE * tops.filter((top) => top + 1 < y).length;
  const stretch = (r: Rect) => ({
    ...r,
    y: lower(r.y),
    height: lower(r.y + r.height) - lower(r.y),
  });
  const { width = 0, height = 0 } = graph.graph();
  return {
    width,
    height: lower(height),
    boxes: boxes.map((_, i) => stretch(rect(`box ${i}`))),
    frames: frames.map((_, i) => stretch(rect(`frame ${i}`))),
    arrows: ends.map(([v, w], i) => {
      const points = graph.edge(v, w).points.map(({ x, y }: Point) => ({ x, y: lower(y) }));
      return backward.has(i) ? points.reverse() : points;
    }),
  };
}

/** The arrows to reverse: take boxes in dependency order, and the earliest when none is free. */
function cycleBreakers(size: number, arrows: Sketch["arrows"]): Set<number> {
  const waiting = new Array<number>(size).fill(0);
  const users = waiting.map((): number[] => []);
  for (const { from, to } of arrows) {
    waiting[to]++;
    users[from].push(to);
  }
  const order = new Array<number>(size).fill(-1);
  for (let turn = 0; turn < size; turn++) {
    const free = waiting.findIndex((n, box) => n === 0 && order[box] < 0);
    const next = free < 0 ? order.indexOf(-1) : free;
    order[next] = turn;
    for (const user of users[next]) waiting[user]--;
  }
  return new Set(arrows.flatMap(({ from, to }, i) => (order[from] > order[to] ? [i] : [])));
}

self.onmessage = (event: MessageEvent<Sketch>) => self.postMessage(arrange(event.data));
