// Asks Jupyter's kernel, over the widget's comm, for what the first view didn't include.

import type { AnyModel } from "@anywidget/types";
import type { Finding, Reply } from "./messages";
import { unpack } from "./unpack";

/** What to ask for. If it starts with a target's name, the reply has that target's findings. */
export type Path = (string | number)[];

export interface Notebook {
  cells: unknown[];
  insertCells(index: number, cells: object[]): void;
}

const NO_KERNEL = "The kernel that made this output is gone. Run the cell again to compute this.";

export class Requests {
  onFindings = (_target: string, _findings: Finding[]) => {};

  constructor(private readonly model: AnyModel) {}

  /** Rejects with a message for the user if the work fails or is stopped, or the kernel dies. */
  ask<T>(want: Path, onStep: (step: string) => void): { answer: Promise<T>; stop(): void } {
    const id = Math.random().toString(36).slice(2); // every view of a widget hears every reply
    let stop = () => {};
    const answer = new Promise<T>((resolve, reject) => {
      if (!isAlive(this.model)) throw new Error(NO_KERNEL);
      const unheard = setTimeout(() => onStep("Waiting for the running cell"), 400);
      const pulse = setInterval(() => isAlive(this.model) || fail(NO_KERNEL), 500);
      const finish = () => {
        clearTimeout(unheard);
        clearInterval(pulse);
        this.model.off("msg:custom", listen);
      };
      const fail = (message: string) => {
        finish();
        reject(new Error(message));
      };
      const listen = (reply: Reply, buffers: DataView[]) => {
        if (reply.id !== id) return;
        clearTimeout(unheard);
        if (reply.findings) this.onFindings(`${want[0]}`, reply.findings);
        if (reply.step !== undefined) onStep(reply.step);
        else if (reply.error !== undefined) fail(reply.error);
        else {
          finish();
          resolve(unpack<T>(buffers[0]));
        }
      };
      // A busy kernel hears this late, so the page doesn't wait for its agreement.
      stop = () => {
        fail("Stopped.");
        if (isAlive(this.model)) this.model.send({ id, stop: true });
      };
      this.model.on("msg:custom", listen);
      this.model.send({ id, want });
    });
    return { answer, stop };
  }

  /** Asks for work that is too quick to need a report of its progress. */
  get<T>(want: Path): Promise<T> {
    return this.ask<T>(want, () => {}).answer;
  }

  /** Says whether this is a saved page, and it has no answer to that request. */
  isUnsaved(want: Path): boolean {
    const answers = this.model.get("saved answers");
    return Boolean(answers) && !answers[JSON.stringify(want)];
  }

  /** The notebook's shared document. Only JupyterLab and Notebook 7 give widgets one. */
  notebook(): Notebook | undefined {
    type Manager = { context?: { model?: { sharedModel?: Notebook } } };
    return (this.model.widget_manager as Manager | undefined)?.context?.model?.sharedModel;
  }
}

export function isAlive(model: AnyModel): boolean {
  // anywidget hides the comm's state, but the ipywidgets Layout is a model that dies with it.
  const manager = model.widget_manager as { kernel?: unknown } | undefined;
  return model.get("layout")?.comm_live !== false && manager?.kernel !== null;
}
