// Hands a sketch of the graph to the layout worker, killing any layout that it supersedes.

import { decode, unpack } from "../unpack";

declare const LAYOUT_WORKER: string; // worker.ts, packed by build.js
const code = await unpack<string>(decode(LAYOUT_WORKER));

const IDLE = 30_000; // milliseconds until an unused worker ends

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

let script: string | undefined;

export class Layouter {
  private worker?: Worker;
  private busy = false;
  private timer = 0;

  /** Starting a worker takes longer than most layouts, so this is called ahead of a click. */
  warm(): Worker {
    script ??= URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
    this.worker ??= new Worker(script);
    clearTimeout(this.timer);
    this.timer = setTimeout(() => (this.busy ? this.warm() : this.stop()), IDLE);
    return this.worker;
  }

  /** Never settles if a later call supersedes it. */
  arrange(sketch: Sketch): Promise<Layout> {
    if (this.busy) this.stop();
    const worker = this.warm();
    this.busy = true;
    return new Promise<Layout>((resolve, reject) => {
      worker.onmessage = (event) => {
        this.busy = false;
        resolve(event.data);
      };
      worker.onerror = (event) => reject(new Error(event.message ?? "web workers are blocked"));
      worker.postMessage(sketch);
    });
  }

  stop(): void {
    clearTimeout(this.timer);
    this.worker?.terminate();
    this.worker = undefined;
    this.busy = false;
  }
}
