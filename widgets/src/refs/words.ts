// Words for an event's kind, and for its place in a kernel's grid and in loops.

import type { Turn } from "./messages";

export const KINDS: Record<string, string> = { r: "read", w: "write", a: "accumulate" };

export function turnText([grid, iteration, backward]: Turn): string {
  const parts = [
    backward && "backward",
    grid.length && `grid (${grid.join(", ")})`,
    iteration.length && `iteration ${iteration.join(", ")}`,
  ];
  return parts.filter(Boolean).join(" · ");
}
