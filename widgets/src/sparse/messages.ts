// What kernelext/views/layout/answers.py sends.

export type State = "padding" | "zero" | "duplicate" | "unsorted" | "out_of_range" | "invalid";
export type Place = [plane: number, row: number, column: number];
export type Window = [plane: number, top: number, bottom: number, left: number, right: number];
export type Ask = <T>(...want: (string | number)[]) => Promise<T>;

export const CELLS = 400; // along a side of a tile
export const CLOSE = 72; // a window no larger than this has its entries listed
export const PAGE = 128;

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
  cell: [height: number, width: number];
  shape: [rows: number, columns: number];
  counts: number[];
  cells: Cell[] | null;
}

export interface Item {
  texts: string[];
  states: State[];
  /** A slot's. */
  place?: Place | null;
  /** A pointer's: the first slot of its line, and the next line's. */
  slots?: [number, number] | null;
}

export interface Chart {
  0: string;
  1: [label: string, length: number | null, text: string][];
}

export interface Summary {
  findings: { kind: string; message: string; slot: number | null }[];
  charts: Chart[];
  times: [title: string, head: string[], rows: Chart[1][], notes: string[]] | null;
  slots: Item[];
  pointers: Item[];
}

export interface Layout {
  label: string;
  heading: string;
  rows: number;
  columns: number;
  planes: number[];
  /** Which of the picture's axes the array has. */
  axes: "both" | "row" | "column" | "none";
  /** If not, entries are coloured by magnitude. */
  signed: boolean;
  block: [number, number];
  byColumn: boolean;
  slotShape: number[];
  batchAxes: number;
  buffers: string[];
  pointers: { name: string; line: string; each: number; count: number } | null;
  tile: Tile;
  summary?: Summary;
}

export const product = (sizes: number[]): number => sizes.reduce((a, b) => a * b, 1);

export function unravel(flat: number, shape: number[]): number[] {
  return shape.map((size, axis) => Math.floor(flat / product(shape.slice(axis + 1))) % (size || 1));
}
