// Stands in for the widget's model where there is no kernel, answering from what the file holds.

import { decode, unpack } from "../unpack";

/** Each string is gzipped JSON in base64, and each key is a request's path as JSON. */
export interface Saved {
  payload: string;
  answers: Record<string, string>;
  /** Why there is no answer: by a whole path, by its first part, or under "" for any other. */
  refusals: string;
}

type Listener = (...args: unknown[]) => void;

export class SavedModel {
  private readonly state: Map<string, unknown>;
  private readonly listeners = new Map<string, Set<Listener>>();

  constructor(private readonly saved: Saved) {
    this.state = new Map(Object.entries({ payload: decode(saved.payload), mark: "page" }));
    this.state.set("selection", {}).set("saved answers", saved.answers);
  }

  get(name: string): unknown {
    return this.state.get(name);
  }

  set(name: string, value: unknown): void {
    if (JSON.stringify(value) === JSON.stringify(this.get(name))) return;
    this.state.set(name, value);
    this.emit(`change:${name}`);
  }

  save_changes(): void {}

  on(event: string, listener: Listener): void {
    this.listeners.set(event, (this.listeners.get(event) ?? new Set()).add(listener));
  }

  off(event: string, listener?: Listener): void {
    if (listener) this.listeners.get(event)?.delete(listener);
    else this.listeners.delete(event);
  }

  async send({ id, want }: { id: string; want?: unknown[] }): Promise<void> {
    if (!want) return; // a Stop, and nothing is running
    const key = JSON.stringify(want);
    const answer = await this.saved.answers[key]; // a real reply never comes before `send` returns
    if (answer) return this.emit("msg:custom", { id, done: true }, [decode(answer)]);
    const why = await unpack<Record<string, string>>(decode(this.saved.refusals));
    const error = why[key] ?? why[`${want[0]}`] ?? why[""];
    this.emit("msg:custom", { id, error }, []);
  }

  private emit(event: string, ...args: unknown[]): void {
    for (const listener of [...(this.listeners.get(event) ?? [])]) listener(...args);
  }
}
