// The conversation and its controls. Nothing is stored, not even the key.

import { listModels, streamChat } from "./api.js";
import { plotForever } from "./plots.js";
import { Reply, choose, element } from "./reply.js";

const NUM_ALTERNATIVES = 5;

const [clear, composer, key, log, message, model, problem, send, settings, system, welcome] = [
  "clear", "composer", "key", "log", "message", "model", "problem", "send", "settings", "system",
  "welcome",
].map((id) => document.getElementById(id));

let history = [];
let running = null;
let frame = null;

function report(error) {
  if (error.status === 401) {
    problem.textContent = key.value ? "That API key is wrong." : "This server needs an API key.";
    if (!key.value) key.focus();
  } else {
    const isNetwork = error instanceof TypeError;
    problem.textContent = isNetwork ? `No answer from the server: ${error.message}` : error.message;
  }
}

async function loadModels() {
  try {
    const names = await listModels(key.value.trim());
    model.replaceChildren(...names.map((name) => new Option(name, name, false, name === model.value)));
    problem.textContent = "";
  } catch (error) {
    report(error);
  }
}

function request(messages) {
  const numbers = [...new FormData(settings)].filter(([, text]) => text !== "");
  return {
    model: model.value,
    messages: system.value ? [{ role: "system", content: system.value }, ...messages] : messages,
    logprobs: true,
    top_logprobs: NUM_ALTERNATIVES,
    ...Object.fromEntries(numbers.map(([name, text]) => [name, Number(text)])),
  };
}

/**
 * Makes a change, and keeps the end in view unless the reader has scrolled away from it. The page
 * is measured once a frame and not once a token, which would not keep up with a fast model.
 */
function following(change) {
  if (frame === null) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    frame = requestAnimationFrame(() => {
      frame = null;
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    });
  }
  change();
}

async function ask(content) {
  const turns = history;
  const question = { role: "user", content };
  const bubble = element("article", "user", content);
  const reply = new Reply();
  running = new AbortController();
  send.textContent = "Stop";
  message.value = problem.textContent = "";
  choose(null);
  log.append(bubble, reply.node);
  log.scrollTop = log.scrollHeight;
  let note = "";
  try {
    const chunks = streamChat(request([...turns, question]), key.value.trim(), running.signal);
    for await (const chunk of chunks) following(() => reply.add(chunk));
  } catch (error) {
    note = running.signal.aborted ? "stopped" : "failed";
    if (note === "failed") report(error);
  }
  running = null;
  send.textContent = "Send";
  if (note && reply.isEmpty) {
    // Nothing came of it, so the message goes back to be sent again.
    if (bubble.isConnected) message.value ||= content;
    bubble.remove();
    reply.node.remove();
  } else {
    following(() => reply.finish(note));
    turns.push(question, { role: "assistant", content: reply.content });
  }
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else if (message.value.trim() && settings.reportValidity()) ask(message.value);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) composer.requestSubmit();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
});
clear.addEventListener("click", () => {
  running?.abort();
  history = [];
  log.replaceChildren(welcome);
  problem.textContent = "";
  choose(null);
  message.focus();
});
key.addEventListener("change", loadModels);

loadModels();
plotForever();
