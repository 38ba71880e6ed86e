// What the source says about a line: its statement, its function, and the name that it assigns.

import type { GraphNode, Place, Source, Trace } from "../messages";

const ASSIGNED = /^\s*([\p{L}_][\p{L}\w, .[\]'"]*?)\s*(?::[^=]+|[-+*/@])?=(?!=)/u;

export function placesOf({ origins }: GraphNode, trace: Trace): Place[] {
  return (origins && trace.origins[origins[0]]) || [];
}

const texts = new WeakMap<Source["lines"], Map<number, string>>();

export function textAt([source, line]: Place, trace: Trace): string {
  const { lines } = trace.sources[source];
  if (!texts.has(lines)) texts.set(lines, new Map(lines));
  return texts.get(lines)?.get(line) ?? "";
}

const statements = new WeakMap<Source, Map<number, number>>();

/** Finds a statement's start. A line continues the one it is under, unless that opens a block. */
export function statement([at, line]: Place, trace: Trace): Place {
  const source = trace.sources[at];
  if (!statements.has(source)) {
    const starts = new Map<number, number>();
    let open = { number: 0, indent: Infinity };
    for (const [number, text] of source.lines) {
      const indent = text.search(/\S/);
      if (indent < 0 || text[indent] === "#") continue;
      if (indent <= open.indent && !")]}".includes(text[indent])) open = { number, indent };
      starts.set(number, open.number);
      if (/:\s*(#.*)?$/.test(text)) open = { number: 0, indent: Infinity };
    }
    statements.set(source, starts);
  }
  return [at, statements.get(source)?.get(line) || line];
}

/** The variables that a statement sets. */
export function assigned(place: Place, trace: Trace): string | undefined {
  return ASSIGNED.exec(textAt(place, trace).replace(/^\s*(for|while|if|with) [^:]*:/, ""))?.[1];
}

const contexts = new WeakMap<Source, Map<number, { name?: string; looped: boolean }>>();

/** The function that a line is in, and whether it is in a loop of that function's. */
export function context([at, line]: Place, trace: Trace): { name?: string; looped: boolean } {
  const source = trace.sources[at];
  if (!contexts.has(source)) {
    const found = new Map();
    const blocks: { indent: number; name?: string; looped: boolean }[] = [];
    for (const [number, text] of source.lines) {
      const indent = text.search(/\S/);
      const continues = statement([at, number], trace)[1] !== number || /^\s*(#|$)/.test(text);
      if (!continues) {
        while ((blocks.at(-1)?.indent ?? -1) >= indent) blocks.pop();
        const name = /^\s*def ([^\s(]+)/.exec(text)?.[1];
        const outer = name ? { name, looped: false } : blocks.at(-1);
        const looped = Boolean(outer?.looped) || /^\s*(for|while) /.test(text);
        blocks.push({ indent, name: outer?.name, looped });
      }
      found.set(number, blocks.at(-1));
    }
    contexts.set(source, found);
  }
  return contexts.get(source)?.get(line) ?? { looped: false };
}
