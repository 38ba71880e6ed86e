// Decides which links get a lane of their own in the layout. Each lane pushes boxes sideways, and
// a few dozen turn a chain of layers into a staircase several screens wide.

import type { Link } from "./layout";

const FEW_SKIPS = 6;
const FAR = 12; // turns

/** Each box's turn: after its inputs, and in a cycle the earliest box goes first. */
export function programOrder(size: number, arrows: Link[]): number[] {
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
 * Only a skip, a link beside a longer path between the same boxes, can do without a lane.
 * Many skips to or from folded groups, such as a gradient's saved activations, become `arcs`.
 * The middle uses of a much-used value branch off the link to its last use, their trunk.
 */
export function lanes(
  links: Link[],
  turn: number[],
  folded: (box: number) => boolean,
): { arcs: Set<Link>; trunkOf: Map<Link, Link> } {
  const leaving = turn.map((): Link[] => []);
  const reach = turn.map(() => 0n); // a bit for each box downstream
  for (const link of links.toSorted((a, b) => turn[b.to] - turn[a.to])) {
    leaving[link.from].push(link);
    reach[link.from] |= reach[link.to] | (1n << BigInt(link.to));
  }
  const leadsTo = (a: Link, b: Link) => (reach[a.to] >> BigInt(b.to)) & 1n;
  const skips = new Set(links.filter((link) => leaving[link.from].some((o) => leadsTo(o, link))));

  const far = [...skips].filter(({ from, to }) =>
    turn[to] - turn[from] > FAR ? folded(from) || folded(to) : folded(from) && folded(to),
  );
  const arcs = new Set(far.length > FEW_SKIPS ? far : []);
  const trunkOf = new Map<Link, Link>();
  for (const all of leaving) {
    const [last, ...others] = all.filter((link) => !arcs.has(link));
    for (const link of others) if (skips.has(link) && leadsTo(link, last)) trunkOf.set(link, last);
  }
  return { arcs, trunkOf };
}
