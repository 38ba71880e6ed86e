// Reads the index that a person types to go to an entry.

import type { Layout } from "./messages";

/** Returns the sizes of those of the picture's axes that the array has. */
function pictured({ axes, rows, columns }: Layout): number[] {
  return { both: [rows, columns], row: [rows], column: [columns], none: [] }[axes];
}

/** Returns the batch's index, if one was typed, and then the row and column. */
export function readIndex(text: string, layout: Layout): [number[], number, number] | null {
  const own = pictured(layout);
  const fits = (index: number[]) =>
    [own, [...layout.planes, ...own]].some(
      (sizes) =>
        sizes.length === index.length &&
        index.every((at, axis) => Number.isInteger(at) && at >= 0 && at < sizes[axis]),
    );
  // The rulers write 250,000, so a comma before three digits groups them, if that gives an index.
  const index = [/(?<=\d),(?=\d{3}(?!\d))/g, /(?<=\d),(?=0\d\d(?!\d))/g]
    .map((commas) => (text.replace(commas, "").match(/[^\s,()[\]]+/g) ?? []).map(Number))
    .find(fits);
  if (!index) return null;
  const batch = index.splice(0, index.length - own.length);
  const [row = 0, column = 0] = layout.axes === "column" ? [0, ...index] : index;
  return [batch, row, column];
}

export function expectedIndex(layout: Layout): string {
  const last = (sizes: number[]) => `(${sizes.map((size) => size - 1).join(", ")})`;
  const own = pictured(layout);
  const whole = [...layout.planes, ...own];
  if (whole.includes(0)) return "This array has no elements to go to.";
  const batched = layout.planes.length ? `, or to ${last(whole)} with its batch` : "";
  return `Type an index from ${last(own.map(() => 1))} to ${last(own)}${batched}.`;
}
