// Dynamo's graphs know modules, but not plain functions. Their calls are read from the lines.

import type { GraphNode, Place, Trace } from "../messages";
import { context, placesOf, statement } from "./code";

interface Call {
  site: string;
  line: number;
  path: string[];
}

const known = new WeakMap<Trace, string[][]>();

/** A node's group, within the calls that lead to its outermost module. */
export function withCalls({ group = [], origins }: GraphNode, trace: Trace): string[] {
  if (trace.framework !== "torch" || !origins) return group;
  if (!known.has(trace)) known.set(trace, calls(trace));
  const at = group[0]?.startsWith("graph ") ? 1 : 0;
  return group.toSpliced(at, 0, ...(known.get(trace)?.[origins[0]] ?? []));
}

/** Returns the calls around each origin, by its id. */
function calls(trace: Trace): string[][] {
  const paths: string[][] = [];
  const taken = new Map<string, number>();
  const open: Call[] = [];
  for (const node of trace.graph.nodes) {
    // Wherever an operation's body goes, it has to go too.
    if (node.opens) return [];
    if (node.backward || !node.origins) continue;
    const frames = functionsOf(placesOf(node, trace), trace);
    open.splice(frames.length);
    for (const [depth, { caller, place, name }] of frames.entries()) {
      const [, line] = statement(place, trace);
      const site = `${caller} ${name}`;
      const again = line < open[depth]?.line && !context(place, trace).looped;
      if (open[depth]?.site !== site || again) {
        const outer = open[depth - 1]?.path ?? [];
        const key = `${outer} ${name}`;
        const n = taken.set(key, (taken.get(key) ?? 0) + 1).get(key);
        open.splice(depth, Infinity, {
          site,
          line,
          path: [...outer, n === 1 ? name : `${name} #${n}`],
        });
      }
      open[depth].line = line;
    }
    paths[node.origins[0]] ??= open.at(-1)?.path ?? [];
  }
  return paths;
}

function functionsOf(
  places: Place[],
  trace: Trace,
): { caller: Place; place: Place; name: string }[] {
  const frames = [];
  for (const [i, place] of places.slice(1).entries()) {
    const { name } = context(place, trace);
    if (name === "forward" || name === "__call__") break;
    const caller = places[i];
    if (name && name !== context(caller, trace).name) frames.push({ caller, place, name });
  }
  return frames;
}
