// Finds operators by what a person types, by the same rules as Python's `Index.search`.

import type { Listed } from "./messages";

const MODULES = {
  jax: /^(jax|lax|jnp)\.((lax|numpy|nn|linalg)\.)*/,
  torch: /^(torch|nn|f)\.((ops|nn|functional|tensor)\.)*/,
};
const SIMILAR = 0.75;

const letters = (name: string) => name.replace(/[_.-]/g, "");
const last = (name: string) => name.slice(name.lastIndexOf(".") + 1);

/** Returns the matches, the best first. If there are none, it returns the names spelled alike. */
export function matches(entries: Listed[], query: string): { found: Listed[]; exact: boolean } {
  const text = query.trim().toLowerCase().replaceAll("::", ".");
  const [wanted, modules] = Object.entries(MODULES).find(([, each]) => each.test(text)) ?? [];
  const words = text.replace(modules ?? "", "").split(/\s+/);
  const typed = words.join("_").replace(/^((?:aten|prims)\.\w+)\..*|_p$/, "$1");
  const bare = letters(typed);
  const ranked = (rank: (entry: Listed) => number) =>
    entries
      .filter(([, framework]) => framework === (wanted ?? framework))
      .map((entry) => ({ entry, rank: rank(entry) }))
      .filter(({ rank }) => rank >= 0)
      .sort((a, b) => a.rank - b.rank)
      .map(({ entry }) => entry);
  const found = ranked(([name, , summary, functions]) => {
    const full = name.toLowerCase();
    const short = last(full);
    return [
      [full, short].includes(typed),
      [full, short].map(letters).includes(bare) || functions.includes(typed),
      short.startsWith(typed),
      full.includes(typed) || letters(short).includes(bare || typed),
      words.every((word) => `${full} ${summary.toLowerCase()}`.includes(word)),
    ].indexOf(true);
  });
  if (found.length) return { found, exact: true };
  const alike = ranked(([name]) => {
    const share = similarity(letters(last(typed)), letters(last(name.toLowerCase())));
    return share >= SIMILAR ? 1 - share : -1;
  });
  return { found: alike, exact: false };
}

/** Returns the share of both words' letters that they have in common, in order. */
function similarity(a: string, b: string): number {
  let common = new Array<number>(b.length + 1).fill(0);
  for (const letter of a) {
    const next = [0];
    for (let i = 0; i < b.length; i++) {
      next.push(letter === b[i] ? common[i] + 1 : Math.max(next[i], common[i + 1]));
    }
    common = next;
  }
  return (2 * common[b.length]) / (a.length + b.length);
}
