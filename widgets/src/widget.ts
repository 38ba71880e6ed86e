// Makes a widget for anywidget that frees its data when its output goes.

import type { RenderProps } from "@anywidget/types";

type Dispose = (() => void) | undefined;

export function widget(render: (props: RenderProps) => Dispose | Promise<Dispose>) {
  return {
    async render(props: RenderProps): Promise<() => void> {
      const dispose = await render(props);
      return () => {
        dispose?.();
        // JupyterLab keeps a removed view's element, which leads to all the data that was drawn.
        props.el.replaceChildren();
      };
    },
  };
}
