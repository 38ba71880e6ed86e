// The divider after a pane, which the pointer or the arrow keys move.

import { el } from "./dom";

const STEP = 24; // pixels

/** `resize` is given the size that the pane should have along its parent's direction. */
export function splitter(
  pane: HTMLElement,
  resize: (pixels: number, tall: boolean) => void,
): HTMLElement {
  const handle = el("div", "kx-splitter");
  handle.role = "separator";
  handle.ariaLabel = "Resize the panes";
  handle.tabIndex = 0;
  const tall = () => handle.offsetWidth > handle.offsetHeight;
  handle.onpointerdown = (event) => {
    event.preventDefault();
    handle.setPointerCapture(event.pointerId);
  };
  handle.onpointermove = ({ pointerId, clientX, clientY }) => {
    if (!handle.hasPointerCapture(pointerId)) return;
    const { left, top } = pane.getBoundingClientRect();
    resize(Math.max(32, tall() ? clientY - top : clientX - left), tall());
  };
  handle.onkeydown = (event) => {
    const by = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    if (!by) return;
    event.preventDefault();
    resize(Math.max(32, (tall() ? pane.offsetHeight : pane.offsetWidth) + by * STEP), tall());
  };
  return handle;
}
