// Hands a sketch of the graph to the layout worker, killing any layout that it supersedes.

declare const LAYOUT_WORKER: string; // worker.ts, bundled by build.js

export interface Point {
  x: number;
  y: number;
}

export interface Rect extends Point {
  width: number;
  height: number;
}

export interface Link {
  from: number;
  to: number;
}

/** `frame` is the index of the enclosing frame, or -1. */
export interface Sketch {
  boxes: { width: number; height: number; frame: number; folded: boolean }[];
  frames: { frame: number }[];
  arrows: Link[];
}

export interface Layout {
  width: number;
  height: number;
  boxes: Rect[];
  frames: Rect[];
  /** Each arrow's bends, without its two ends; null for one to draw as an arc beside the boxes. */
  arrows: (Point[] | null)[];
}

let script: string | undefined;

export class Layouter {
  private worker?: Worker;

  /** Never settles if a later call supersedes it. */
  arrange(sketch: Sketch): Promise<Layout> {
    this.stop();
    script ??= URL.createObjectURL(new Blob([LAYOUT_WORKER], { type: "text/javascript" }));
    const worker = new Worker(script);
    this.worker = worker;
    return new Promise<Layout>((resolve, reject) => {
      worker.onmessage = (event) => resolve(event.data);
      worker.onerror = (event) => reject(new Error(event.message ?? "web workers are blocked"));
      worker.postMessage(sketch);
    }).finally(() => worker.terminate());
  }

  stop(): void {
    this.worker?.terminate();
  }
}
