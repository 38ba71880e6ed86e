// Decodes a message from Python, which `pack` in kernelext/views/messages.py has encoded.

export function unpack<T>(gzipped: DataView): Promise<T> {
  const stream = new Blob([gzipped as DataView<ArrayBuffer>]).stream();
  return new Response(stream.pipeThrough(new DecompressionStream("gzip"))).json();
}

export function decode(base64: string): DataView {
  const text = atob(base64);
  const array = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) array[at] = text.charCodeAt(at);
  return new DataView(array.buffer);
}
