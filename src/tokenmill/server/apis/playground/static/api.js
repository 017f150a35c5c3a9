// The server's routes. Addresses are relative, so the page works behind a proxy's prefix.

const PATIENCE_MS = 5000;

export class Refusal extends Error {
  constructor(status, message, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

async function call(path, key, init) {
  // No key has other characters, and a header could not carry a curly quote.
  if (!/^[ -~]*$/.test(key)) throw new Refusal(401, "The API key is wrong");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...init, headers });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  throw new Refusal(response.status, error?.message ?? `HTTP ${response.status}`, error?.code);
}

export async function listModels(key) {
  const response = await call("v1/models", key, { signal: AbortSignal.timeout(PATIENCE_MS) });
  return (await response.json()).data;
}

/** Yields the chunks of a chat completion. */
export async function* streamChat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The reply was cut off");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (!event.startsWith("data: ")) continue;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

/** A function from a metric's name, without the prefix `vllm:`, to its value for each model. */
export async function readMetrics() {
  const response = await call("metrics", "", { signal: AbortSignal.timeout(PATIENCE_MS) });
  const samples = [...(await response.text()).matchAll(/^vllm:(\w+).* (\S+)$/gm)];
  return (name) => samples.filter((sample) => sample[1] === name).map((sample) => Number(sample[2]));
}
