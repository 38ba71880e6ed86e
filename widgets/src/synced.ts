// Keeps a view in step with its widget's `selection`, which Python and other views can set too.

import type { AnyModel } from "@anywidget/types";

/** Calls `follow` with what others select. Returns the function that tells them of this view's. */
export function synced<T extends object>(
  model: AnyModel,
  follow: (selection: Partial<T>) => void,
): (selection: Partial<T>) => void {
  let busy = false; // so that neither direction echoes back
  const alone = (work: () => void) => {
    if (busy) return;
    busy = true;
    try {
      work();
    } finally {
      busy = false;
    }
  };
  const changed = () => alone(() => follow(model.get("selection")));
  model.on("change:selection", changed);
  if (Object.keys(model.get("selection")).length) changed();
  return (selection) =>
    alone(() => {
      // Drop undefined values, as Python's echo will, so that the echo doesn't count as a change.
      model.set("selection", JSON.parse(JSON.stringify(selection)));
      model.save_changes();
    });
}
