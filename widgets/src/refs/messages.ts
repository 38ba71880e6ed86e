// What kernelext/views/refs sends.

import type { Finding, Place, Source } from "../messages";

export interface Lane {
  name: string;
  shape: number[];
  type: string;
  role: string;
}

export type Block = [start: number, stop: number][];
export type Turn = [grid: number[], iteration: number[], backward: boolean];
export type Cell = [brief: string, full: string];

/** A Ref in bins, row by row: one character each. */
export interface Bins {
  bins: [rows: number, columns: number];
  levels: string;
  touched: string;
}

/** One event's window on its Ref, which is drawn as a matrix of `size`. */
export interface Frame {
  index: string;
  touched: number;
  size: [rows: number, columns: number];
  rows: number[];
  labels: string[];
  columns: number[];
  counts: number[][];
  /** Before and after. A read has only the first. */
  values: Cell[][][];
  map: Bins | null;
  blocks: [ref: string, Block][];
}

export interface Timeline {
  heading: string;
  sources: Source[];
  origins: Place[][];
  findings: Finding[];
  lanes: Lane[];
  /** These four have an entry for each event. */
  lane: number[];
  kind: string;
  origin: number[];
  turn: number[];
  turns: Turn[];
  problems: Record<number, string[]>;
  frames: Frame[];
}

export const KINDS: Record<string, string> = { r: "read", w: "write", a: "accumulate" };

export function turnText([grid, iteration, backward]: Turn): string {
  const parts = [
    backward && "backward",
    grid.length && `grid (${grid.join(", ")})`,
    iteration.length && `iteration ${iteration.join(", ")}`,
  ];
  return parts.filter(Boolean).join(" · ");
}
