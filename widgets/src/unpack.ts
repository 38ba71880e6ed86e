// Decodes a message from Python, which `pack` in kernelext/views/messages.py has encoded.

export function unpack<T>(gzipped: DataView): Promise<T> {
  const stream = new Blob([gzipped as DataView<ArrayBuffer>]).stream();
  return new Response(stream.pipeThrough(new DecompressionStream("gzip"))).json();
}
