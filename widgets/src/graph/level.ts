// Lays out the inside of one frame, top to bottom. dagre orders each rank and places it sideways.

import { Graph, layout } from "@dagrejs/dagre";
import { ranks, skips } from "./lanes";
import type { Link, Point, Size } from "./layout";

export const OUTSIDE = -1;
const GAP = 17; // between ranks
const CORNER = 10; // arrows keep this far from the sides of a box

/** One value's way between two members, or between a member and the outside. */
export interface Wire extends Link {
  /** The box that made the value. */
  value: number;
  /** Where it leaves or enters a member that is a frame, from that frame's left. */
  exit?: number;
  entry?: number;
}

export interface Level extends Size {
  members: Point[];
  /** A wire from or to the outside has a point above or below the members. */
  wires: Point[][];
}

export function arrangeLevel(sizes: Size[], wires: Wire[]): Level {
  // A value that crosses the frame has a port, which is a node in a rank of its own.
  const ports = [...new Set(wires.filter(crosses).map(portName))];
  const port = (wire: Wire) => sizes.length + ports.indexOf(portName(wire));
  const links = wires.map((wire) => ({
    ...wire,
    from: wire.from === OUTSIDE ? port(wire) : wire.from,
    to: wire.to === OUTSIDE ? port(wire) : wire.to,
  }));
  const inner = links.filter((_, i) => !crosses(wires[i]));
  const within = ranks(sizes.length, inner).map((rank) => rank + 1);
  const last = Math.max(...within) + 1;
  const rank = [...within, ...ports.map((name) => (name.startsWith("in") ? 0 : last))];
  const all = [...sizes, ...ports.map(() => ({ width: 0, height: 0 }))];

  // The middle uses of a much-used value branch off the lane to its last use, their trunk.
  const trunkOf = new Map<Wire, Wire>();
  for (const skip of skips(links, rank)) {
    const same = links.filter(({ from, value }) => from === skip.from && value === skip.value);
    const trunk = same.reduce((a, b) => (rank[b.to] > rank[a.to] ? b : a));
    if (trunk !== skip) trunkOf.set(skip, trunk);
  }

  const graph = new Graph({ multigraph: true });
  graph.setGraph({ nodesep: 14, edgesep: 6, ranker: "none" as "tight-tree" });
  // Every other rank of dagre's is for the labels of edges.
  for (const [i, size] of all.entries()) graph.setNode(`${i}`, { ...size, rank: 2 * rank[i] });
  const edge = ({ from, to, value }: Wire) => ({ v: `${from}`, w: `${to}`, name: `${value}` });
  for (const link of links) if (!trunkOf.has(link)) graph.setEdge(edge(link), {});
  layout(graph);

  const lefts = all.map(({ width }, i) => graph.node(`${i}`).x - width / 2);
  const lanesOf = (link: Wire): number[] => {
    const points: Point[] = graph.edge(edge(trunkOf.get(link) ?? link)).points;
    const passed = rank[link.to] - rank[link.from] - 1;
    return Array.from({ length: passed }, (_, n) => points[2 * n + 2].x);
  };
  const on = (i: number, x: number) => {
    const inset = Math.min(CORNER, all[i].width / 2);
    return Math.max(lefts[i] + inset, Math.min(lefts[i] + all[i].width - inset, x));
  };
  const middle = (i: number, fixed?: number) => lefts[i] + (fixed ?? all[i].width / 2);

  // dagre lines up middles, but a wire meets a frame anywhere. So above and below the widest
  // member, whatever has a rank to itself moves to where its wires go.
  const widest = all.reduce((a, { width }, i) => (width > all[a].width ? i : a), 0);
  const [low, high] = [Math.min(...lefts), Math.max(...lefts.map((x, i) => x + all[i].width))];
  const away = (i: number) => Math.abs(rank[i] - rank[widest]);
  for (const i of [...all.keys()].sort((a, b) => away(a) - away(b))) {
    const passing = links.some(({ from, to }) => rank[from] < rank[i] && rank[i] < rank[to]);
    if (!away(i) || passing || rank.some((r, other) => r === rank[i] && other !== i)) continue;
    const above = rank[i] < rank[widest];
    const shifts = links
      .filter((link) => (above ? link.from : link.to) === i && !lanesOf(link).length)
      .map(({ from, to, exit, entry }) => middle(to, entry) - middle(from, exit));
    const shift = shifts.reduce((sum, each) => sum + each / shifts.length, 0);
    lefts[i] = Math.max(low, Math.min(high - all[i].width, lefts[i] + (above ? shift : -shift)));
  }

  const paths = links.map((link) => {
    const { from, to, exit, entry } = link;
    const lanes = lanesOf(link);
    // Straight if it can be, through the middle of the narrower end.
    const toLeads = exit === undefined && (entry !== undefined || all[to].width < all[from].width);
    const aim = toLeads ? middle(to, entry) : middle(from, exit);
    const start = exit === undefined ? on(from, lanes[0] ?? aim) : middle(from, exit);
    const end = entry === undefined ? on(to, lanes.at(-1) ?? start) : middle(to, entry);
    return [start, ...lanes, end];
  });

  const heights = Array.from({ length: last + 1 }, (_, r) =>
    Math.max(0, ...all.filter((_, i) => rank[i] === r).map(({ height }) => height)),
  );
  const swings = heights.map(() => 0);
  for (const [i, xs] of paths.entries()) {
    for (let n = 1; n < xs.length; n++) {
      const r = rank[links[i].from] + n;
      swings[r] = Math.max(swings[r], Math.abs(xs[n] - xs[n - 1]));
    }
  }
  const tops = [0];
  for (let r = 1; r <= last; r++) {
    const room = Math.min(28, swings[r] / 12);
    const gap = r === 1 || r === last ? (swings[r] > 1 ? 10 + room : 5) : GAP + room;
    tops[r] = tops[r - 1] + heights[r - 1] + Math.round(gap);
  }
  const xs = [...lefts, ...lefts.map((x, i) => x + all[i].width), ...paths.flat()];
  const left = xs.reduce((a, b) => Math.min(a, b));
  const top = (i: number) => tops[rank[i]] + Math.round((heights[rank[i]] - all[i].height) / 2);
  return {
    width: xs.reduce((a, b) => Math.max(a, b)) - left,
    height: tops[last],
    members: sizes.map((_, i) => ({ x: lefts[i] - left, y: top(i) })),
    wires: paths.map((path, i) => {
      const { from, to } = links[i];
      return path.flatMap((x, n) => {
        const r = rank[from] + n;
        const above = n ? tops[r] : top(from) + all[from].height;
        const below = n < path.length - 1 ? tops[r] + heights[r] : top(to);
        return [above, below].map((y) => ({ x: x - left, y }));
      });
    }),
  };
}

const crosses = ({ from, to }: Wire) => from === OUTSIDE || to === OUTSIDE;

const portName = ({ from, value }: Wire) => `${from === OUTSIDE ? "in" : "out"} ${value}`;
