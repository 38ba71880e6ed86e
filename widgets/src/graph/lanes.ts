// Decides each box's rank, and which links get a lane of their own. Each lane pushes boxes
// sideways, and a few dozen turn a chain of layers into a staircase several screens wide.

import type { Link } from "./layout";

const FEW_SKIPS = 6;
const MOST_SKIPS = 60;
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
 * The links to draw as arcs beside the boxes: those that go back, since folded groups can depend
 * on each other both ways, and skips over folded groups where there are many.
 */
export function arcs<L extends Link>(links: L[], folded: boolean[]): L[] {
  const turn = programOrder(folded.length, links);
  const skipping = skips(
    links.filter(({ from, to }) => turn[from] < turn[to]),
    turn,
  );
  const far = skipping.filter(
    ({ from, to }) =>
      skipping.length > MOST_SKIPS ||
      (turn[to] - turn[from] > FAR ? folded[from] || folded[to] : folded[from] && folded[to]),
  );
  const back = links.filter(({ from, to }) => turn[from] > turn[to]);
  return far.length > FEW_SKIPS ? [...back, ...far] : back;
}

/** The links that run beside a longer path between the same boxes. */
export function skips<L extends Link>(links: L[], turn: number[]): L[] {
  const beyond = turn.map(() => 0n); // a bit for each box two or more links downstream
  const reach = turn.map(() => 0n);
  for (const { from, to } of links.toSorted((a, b) => turn[b.from] - turn[a.from])) {
    beyond[from] |= reach[to];
    reach[from] |= reach[to] | (1n << BigInt(to));
  }
  return links.filter(({ from, to }) => (beyond[from] >> BigInt(to)) & 1n);
}

/** Ranks each box as early as it can, but a side branch just before its first user. */
export function ranks(size: number, links: Link[]): number[] {
  const turn = programOrder(size, links);
  const rank = turn.map(() => 0);
  const users = turn.map((): number[] => []);
  const inputs = turn.map(() => 0);
  for (const { from, to } of links.toSorted((a, b) => turn[a.from] - turn[b.from])) {
    rank[to] = Math.max(rank[to], rank[from] + 1);
    users[from].push(to);
    inputs[to]++;
  }
  for (const box of [...turn.keys()].sort((a, b) => turn[b] - turn[a])) {
    if (users[box].length && inputs[box] <= users[box].length) {
      rank[box] = Math.min(...users[box].map((user) => rank[user])) - 1;
    }
  }
  return rank;
}
