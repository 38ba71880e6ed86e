// Generated from kernelext/views/diff/messages.py.
// Don't edit this file. To renew it, run: python scripts/generate_messages.py

import type { Finding } from "../messages";

export type Status = "same" | "added" | "removed" | "changed";

export type ListName = string | number;

export type CodeLine = [number, string, string, [number, number][]];

export interface Item {
  name: string;
  note: string;
  tags?: string[];
  source?: [string, string, string];
  path?: string;
}

export type Difference = [name: string, before: string, after: string];

export interface Pair {
  index: number;
  status: Status;
  sides: (Item | null)[];
  differences: Difference[];
  lines: number[];
}

export interface CodePair {
  index: number;
  status: Status;
  code: (CodeLine | null)[];
}

export type Fold = [start: number, stop: number, differing: number];

export type Row = Pair | CodePair | Fold;

export interface Tab {
  name: ListName;
  title: string;
  counts: Record<string, number>;
  rows: Row[];
}

export type Figure = [name: string, before: string, after: string, change: string];

export interface Comparison {
  sides: [string, string][];
  stages: string[];
  figures: Figure[];
  times: Figure[];
  findings: Finding[];
  lists: Tab[];
}
