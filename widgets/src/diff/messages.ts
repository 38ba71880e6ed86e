// What the kernel sends for a diff. See kernelext/views/diff/widget.py.

export type Status = "same" | "added" | "removed" | "changed";
export type ListName = "operation" | "kernel" | "stage" | number; // a number is a kernel's code

export interface Item {
  name: string;
  note: string;
  tags?: string[];
  source?: [where: string, text: string, spans: string];
  path?: string;
}

export interface Pair {
  index: number;
  status: Status;
  sides: (Item | null)[];
  differences: [name: string, before: string, after: string][];
  lines: number[];
}

export interface CodePair {
  index: number;
  status: Status;
  code: ([number: number, text: string, spans: string, edits: [number, number][]] | null)[];
}

export interface Fold {
  fold: [start: number, stop: number, differing: number];
}

export type Row = Pair | CodePair | Fold;

export interface Listing {
  name: ListName;
  title: string;
  counts: Partial<Record<Status, number>>;
  rows: Row[];
}

export interface Comparison {
  sides: [label: string, target: string][];
  stages: string[];
  figures: [name: string, before: string, after: string, change: string][];
  findings: { kind: string; message: string }[];
  lists: Listing[];
}

export interface Selection {
  kind?: ListName;
  index?: number;
  status?: Status;
  name?: string;
  lines?: number[];
}

export const MARKS = { same: "", added: "+", removed: "−", changed: "~" };
