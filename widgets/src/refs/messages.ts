// Generated from kernelext/views/refs/messages.py.
// Don't edit this file. To renew it, run: python scripts/generate_messages.py

import type { Finding, Place, Source } from "../messages";

export type Block = [number, number][];

export type Turn = [number[], number[], boolean];

export interface Lane {
  name: string;
  shape: number[];
  type: string;
  role: string;
}

export interface Bins {
  bins: number[];
  levels: string;
  touched: string;
}

export interface Frame {
  index: string;
  touched: number;
  size: [number, number];
  rows: number[];
  labels: string[];
  columns: number[];
  counts: number[][];
  values: [string, string][][][];
  map: Bins | null;
  blocks: [string, Block][];
}

export interface Timeline {
  heading: string;
  sources: Source[];
  origins: Place[][];
  findings: Finding[];
  lanes: Lane[];
  lane: number[];
  kind: string;
  origin: number[];
  turn: number[];
  turns: Turn[];
  problems: Record<number, string[]>;
  frames: Frame[];
}
