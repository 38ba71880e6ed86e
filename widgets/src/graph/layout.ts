// Hands a sketch of the graph to the layout worker, killing any layout that it supersedes.

import { decode, unpack } from "../unpack";

declare const LAYOUT_WORKER: string; // worker.ts, packed by build.js
const code = await unpack<string>(decode(LAYOUT_WORKER));

export interface Point {
  x: number;
  y: number;
}

export interface Size {
  width: number;
  height: number;
}

export interface Rect extends Point, Size {}

export interface Link {
  from: number;
  to: number;
}

/** `frame` is the index of the enclosing frame, or -1. A frame's size is that of its title. */
export interface Sketch {
  boxes: (Size & { frame: number; folded: boolean })[];
  frames: (Size & { frame: number; flow: "down" | "up" | "across" })[];
  arrows: Link[];
}

export interface Layout extends Size {
  boxes: Rect[];
  frames: Rect[];
  /** Each arrow's points, from end to end; null for one to draw from side to side. */
  arrows: (Point[] | null)[];
}

// Starting a worker takes longer than most layouts, so the page keeps an idle one for all its graphs.
// anywidget loads this module anew for each widget, and they may come from different releases.
const page = globalThis as { kernelextWorkers?: Map<string, Worker> };
page.kernelextWorkers ??= new Map();
const idle = page.kernelextWorkers;

let script: string | undefined;

export class Layouter {
  private busy?: Worker;

  /** Returns the idle worker, and starts one if there is none. Call it ahead of a click. */
  warm(): Worker {
    script ??= URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
    const worker = idle.get(code) ?? new Worker(script);
    // If it can't start, the next layout tries another, and reports that one's failure.
    worker.onerror = () => idle.delete(code);
    idle.set(code, worker);
    return worker;
  }

  /** Never settles if a later call supersedes it. */
  arrange(sketch: Sketch): Promise<Layout> {
    this.stop();
    const worker = this.warm();
    idle.delete(code);
    this.busy = worker;
    return new Promise<Layout>((resolve, reject) => {
      worker.onmessage = (event) => {
        this.busy = undefined;
        worker.onmessage = worker.onerror = null; // or the page would keep this widget's data
        idle.get(code)?.terminate();
        idle.set(code, worker);
        resolve(event.data);
      };
      worker.onerror = (event) => reject(new Error(event.message ?? "web workers are blocked"));
      worker.postMessage(sketch);
    });
  }

  stop(): void {
    this.busy?.terminate();
    this.busy = undefined;
  }
}
