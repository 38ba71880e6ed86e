// Bundles the widgets into the Python package, with the graph's layout worker inlined and gzipped.

import { existsSync, readdirSync } from "node:fs";
import { gzipSync } from "node:zlib";
import { build } from "esbuild";

const LIMIT = 200_000; // bytes: anywidget sends the bundle again with every widget
const shared = { bundle: true, minify: true, target: "es2022", legalComments: "none" };

// Each folder with an index.ts is a widget of its own, with a style sheet of its name.
const others = readdirSync("src").filter((name) => existsSync(`src/${name}/index.ts`));

const worker = await build({ ...shared, entryPoints: ["src/graph/worker.ts"], write: false });
const packed = gzipSync(JSON.stringify(worker.outputFiles[0].text), { level: 9 });
const { metafile } = await build({
  ...shared,
  format: "esm",
  entryPoints: [
    { in: "src/index.ts", out: "explorer" },
    { in: "src/style/index.css", out: "explorer" },
    ...others.flatMap((out) => [
      { in: `src/${out}/index.ts`, out },
      { in: `src/style/${out}.css`, out },
    ]),
  ],
  outdir: "../kernelext/views/static",
  define: { LAYOUT_WORKER: JSON.stringify(packed.toString("base64")) },
  metafile: true,
});

for (const name of ["explorer", ...others]) {
  const files = Object.entries(metafile.outputs).filter(([path]) => path.includes(`/${name}.`));
  const bytes = files.reduce((sum, [, file]) => sum + file.bytes, 0);
  if (bytes > LIMIT) throw new Error(`The ${name} is ${bytes} bytes; the limit is ${LIMIT}.`);
  console.log(`Built the ${name}: ${Math.round(bytes / 1000)} kB`);
}
