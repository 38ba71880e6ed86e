// Runs dagre in a web worker, so that no graph can freeze the notebook.

import { Graph, layout } from "@dagrejs/dagre";
import type { Layout, Point, Rect, Sketch } from "./layout";

type Link = Sketch["arrows"][number];

const TITLE = 15; // the room that a frame's title needs beyond dagre's own padding
const MARGIN = 14;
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
  const trunkOf = trunks(links, turn);
  for (const link of links) {
    if (!trunkOf.has(link)) graph.setEdge(`box ${link.from}`, `box ${link.to}`, {});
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
    width,
    height: lower(height),
    boxes: boxes.map((_, i) => stretch(rect(`box ${i}`))),
    frames: frames.map((_, i) => stretch(rect(`frame ${i}`))),
    arrows: links.map((link, i) => {
      const bends = route(link).map(({ x, y }) => ({ x, y: lower(y) }));
      return link === arrows[i] ? bends : bends.reverse();
    }),
  };
}

/** Each box's turn: after its inputs, and in a cycle the earliest box goes first. */
function programOrder(size: number, arrows: Link[]): number[] {
  const waiting = new Array<number>(size).fill(0);
  const users = waiting.map((): number[] => []);
  for (const { from, to } of arrows) {
    waiting[to]++;
    users[from].push(to);
  }
  const turns = new Array<number>(size).fill(-1);
  for (let turn = 0; turn < size; turn++) {
    const free = waiting.findIndex((n, box) => n === 0 && turns[box] < 0);
    const next = free < 0 ? turns.indexOf(-1) : free;
    turns[next] = turn;
    for (const user of users[next]) waiting[user]--;
  }
  return turns;
}

/**
 * A value used all along a chain, such as a mask in every layer, would get a lane for each use
 * and push the chain into a staircase. Its middle uses branch off the link to its last one.
 */
function trunks(links: Link[], turn: number[]): Map<Link, Link> {
  const leaving = turn.map((): Link[] => []);
  const reach = turn.map(() => 0n); // a bit for each box downstream
  for (const link of links.toSorted((a, b) => turn[b.to] - turn[a.to])) {
    leaving[link.from].push(link);
    reach[link.from] |= reach[link.to] | (1n << BigInt(link.to));
  }
  const leadsTo = (a: Link, b: Link) => (reach[a.to] >> BigInt(b.to)) & 1n;
  const trunkOf = new Map<Link, Link>();
  for (const [last, ...others] of leaving) {
    for (const link of others) {
      if (leadsTo(link, last) && others.some((o) => leadsTo(o, link))) trunkOf.set(link, last);
    }
  }
  return trunkOf;
}

self.onmessage = (event: MessageEvent<Sketch>) => self.postMessage(arrange(event.data));
