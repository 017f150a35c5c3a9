// The server's routes. Addresses are relative, so the page works behind a proxy's prefix.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, init = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...init, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `HTTP ${response.status}`);
}

export async function listModels(key) {
  const { data } = await (await call("v1/models", key)).json();
  return data.map((model) => model.id);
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

/** The value of each metric without the prefix `vllm:`, summed over its labels. */
export async function readMetrics() {
  const response = await call("metrics", "", { signal: AbortSignal.timeout(5000) });
  const values = {};
  for (const [, name, value] of (await response.text()).matchAll(/^vllm:(\w+).* (\S+)$/gm)) {
    values[name] = (values[name] ?? 0) + Number(value);
  }
  return values;
}
