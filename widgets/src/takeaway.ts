// Copy and Download, for any text.

import { button, el } from "./dom";

const SUFFIXES: Record<string, string> = {
  python: "py",
  triton: "py",
  stablehlo: "mlir",
  llvm: "ll",
  asm: "s",
  amdgcn: "s",
  library: "txt",
  text: "txt",
};

export function takeaway(text: () => string, name: string, language: string): HTMLElement {
  const copy = button("Copy", async () => {
    copy.textContent = await navigator.clipboard.writeText(text()).then(
      () => "Copied",
      () => "Not allowed",
    );
    setTimeout(() => copy.replaceChildren("Copy"), 1500);
  });
  const save = button("Download", () => {
    const href = URL.createObjectURL(new Blob([text()], { type: "application/octet-stream" }));
    const download = `${name.replace(/[^\w.-]+/g, "_")}.${SUFFIXES[language] ?? language}`;
    Object.assign(el("a"), { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
  // A page served over plain HTTP has no clipboard.
  return el("div", "kx-takeaway", navigator.clipboard && copy, save);
}
