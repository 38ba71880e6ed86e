// Bundles the explorer into the Python package, with its layout worker inlined as text.

import { build } from "esbuild";

const LIMIT = 200_000; // bytes: anywidget sends the bundle again with every widget
const shared = { bundle: true, minify: true, target: "es2022", legalComments: "none" };

const worker = await build({ ...shared, entryPoints: ["src/graph/worker.ts"], write: false });
const { metafile } = await build({
  ...shared,
  format: "esm",
  entryPoints: [
    { in: "src/index.ts", out: "explorer" },
    { in: "src/style/index.css", out: "explorer" },
  ],
  outdir: "../kernelext/views/static",
  define: { LAYOUT_WORKER: JSON.stringify(worker.outputFiles[0].text) },
  metafile: true,
});

const bytes = Object.values(metafile.outputs).reduce((sum, file) => sum + file.bytes, 0);
if (bytes > LIMIT) throw new Error(`The bundle is ${bytes} bytes; the limit is ${LIMIT}.`);
console.log(`Built the explorer: ${Math.round(bytes / 1000)} kB`);
