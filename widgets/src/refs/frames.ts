// Gets events' values from Python: one request at a time, so that a drag builds no queue.

import type { Requests } from "../requests";
import type { Frame, Timeline } from "./messages";

const MOST_KEPT = 1000;
const LEAD = 12; // events that are to be ready ahead of someone who is stepping

interface Listener {
  show(frame: Frame): void;
  fail(message: string): void;
  say(news: string): void;
}

export class Frames {
  private readonly kept = new Map<string, Frame>();
  /** An event, and perhaps the corner of its window. Null once it is shown. */
  private wanted: number[] | null = null;
  private at = 0;
  private direction = 0;
  private asking = false;

  constructor(
    private readonly timeline: Timeline,
    private readonly requests: Requests,
    private readonly listener: Listener,
  ) {}

  want(wanted: number[]): void {
    const moved = wanted[0] - this.at;
    this.direction = Math.abs(moved) <= LEAD ? Math.sign(moved) : 0;
    [this.at, this.wanted] = [wanted[0], wanted];
    this.serve();
  }

  private known(key: number[]): Frame | undefined {
    return (key.length === 1 && this.timeline.frames[key[0]]) || this.kept.get(`${key}`);
  }

  private async serve(): Promise<void> {
    const ready = this.wanted && this.known(this.wanted);
    if (ready) {
      this.wanted = null;
      this.listener.show(ready);
    }
    const { wanted, direction } = this;
    const ahead = Array.from({ length: LEAD }, (_, i) => this.at + (i + 1) * direction).find(
      (at) => direction && at in this.timeline.lane && !this.known([at]),
    );
    if (this.asking || (!wanted && ahead === undefined)) return;
    if (this.kept.size > MOST_KEPT) this.kept.clear();
    this.asking = true;
    try {
      if (wanted) this.kept.set(`${wanted}`, await this.ask<Frame>("frame", ...wanted));
      else if (ahead !== undefined) {
        const run = await this.ask<Frame[]>("ahead", ahead, direction);
        for (const [i, frame] of run.entries()) this.kept.set(`${ahead + i * direction}`, frame);
      }
    } catch (error) {
      // If an event ahead failed, it is asked for again, and its error shown, on reaching it.
      this.direction = 0;
      if (wanted && wanted === this.wanted) {
        this.wanted = null;
        this.listener.fail((error as Error).message);
      }
    }
    this.asking = false;
    this.listener.say("");
    await this.serve();
  }

  private ask<T>(what: string, ...numbers: number[]): Promise<T> {
    const onStep = (step: string) => this.listener.say(step === "Starting" ? "" : `${step}…`);
    return this.requests.ask<T>([what, ...numbers], onStep).answer;
  }
}
