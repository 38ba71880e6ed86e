// Runs dagre in a web worker, so that no graph can freeze the notebook.

import { Graph, layout } from "@dagrejs/dagre";
import { lanes, programOrder } from "./lanes";
import type { Layout, Link, Point, Rect, Sketch } from "./layout";

const TITLE = 15; // the room that a frame's title needs beyond dagre's own padding
const MARGIN = 14;
const ARC_ROOM = 130;
const GAP = 20; // between ranks

function arrange({ boxes, frames, arrows }: Sketch): Layout {
  const graph = new Graph({ compound: true });
  graph.setGraph({ ranksep: GAP, nodesep: 18, edgesep: 6, marginx: MARGIN, marginy: MARGIN });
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
  const turn = programOrder(boxes.length, arrows);
  const links = arrows.map((a) => (turn[a.from] < turn[a.to] ? a : { from: a.to, to: a.from }));
  const { arcs, trunkOf } = lanes(links, turn, (box) => boxes[box].folded);
  for (const link of links) {
    if (arcs.has(link) || trunkOf.has(link)) continue;
    graph.setEdge(`box ${link.from}`, `box ${link.to}`, {});
  }
  layout(graph);

  const rect = (id: string): Rect => {
    const { x, y, width, height } = graph.node(id);
    return { x: x - width / 2, y: y - height / 2, width, height };
  };
  const route = (link: Link): Point[] => {
    const trunk = trunkOf.get(link);
    if (!trunk) return graph.edge(`box ${link.from}`, `box ${link.to}`).points.slice(1, -1);
    const target = rect(`box ${link.to}`);
    const shared = route(trunk).filter(({ y }) => y < target.y);
    const { x, y } = shared[shared.length - 1];
    return [...shared, { x: Math.max(target.x, Math.min(target.x + target.width, x)), y }];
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
    width: width + (arcs.size ? ARC_ROOM : 0),
    height: lower(height),
    boxes: boxes.map((_, i) => stretch(rect(`box ${i}`))),
    frames: frames.map((_, i) => stretch(rect(`frame ${i}`))),
    arrows: links.map((link, i) => {
      if (arcs.has(link)) return null;
      const bends = route(link).map(({ x, y }) => ({ x, y: lower(y) }));
      return link === arrows[i] ? bends : bends.reverse();
    }),
  };
}

self.onmessage = (event: MessageEvent<Sketch>) => self.postMessage(arrange(event.data));
