// Generated from kernelext/views/sparse/messages.py.
// Don't edit this file. To renew it, run: python scripts/generate_messages.py

export const CELLS = 400;
export const CLOSE = 72;
export const PAGE = 128;

export type State = "padding" | "zero" | "duplicate" | "unsorted" | "out_of_range" | "invalid";

export type Axes = "both" | "row" | "column" | "none";

export type Position = [number, number, number];

export interface Cell {
  row: number;
  column: number;
  slots: number[];
  text: string;
  full: string;
  value: number | null;
  states: State[];
}

export interface Tile {
  plane: number;
  top: number;
  left: number;
  cell: [number, number];
  shape: [number, number];
  counts: number[];
  cells: Cell[] | null;
}

export interface Item {
  texts: string[];
  states: State[];
  place?: Position | null;
  slots?: number[] | null;
}

export interface Pointers {
  name: string;
  line: string;
  each: number;
  count: number;
}

export type Problem = [kind: string, message: string, slot: number | null];

export type Bar = [label: string, length: number | null, text: string];

export type Chart = [title: string, bars: Bar[]];

export type Table = [title: string, head: string[], rows: Bar[][], notes: string[]];

export interface Summary {
  findings: Problem[];
  charts: Chart[];
  times: Table | null;
  slots: Item[];
  pointers: Item[];
}

export interface Layout {
  label: string;
  heading: string;
  note: string;
  rows: number;
  columns: number;
  planes: number[];
  axes: Axes;
  signed: boolean;
  block: [number, number];
  by_column: boolean;
  slot_shape: number[];
  batch_axes: number;
  buffers: string[];
  pointers: Pointers | null;
  tile: Tile;
  summary?: Summary;
}
