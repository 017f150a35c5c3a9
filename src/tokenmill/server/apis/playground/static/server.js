// Follows the server: whether it answers, the key that it wants, and its models. The key is never stored.

import { listModels, readMetrics } from "./api.js";
import { byId, setText } from "./dom.js";
import { plot } from "./plots.js";

const STATES = { unloaded: "not loaded", failed: "failed to load" };
const [picker, keyForm, keyField, keyProblem] = ["model", "key-form", "key", "key-problem"].map(byId);

let cards = [];
let isDown = false;
let wanted = null;
let numRefreshes = 0;
export let key = "";

export const cardOf = (name) => cards.find((card) => card.id === name);
export const chosenModel = () => cardOf(picker.value);

/** A model that has not been loaded yet may not know. */
export const takesImages = () => chosenModel()?.input_modalities?.includes("image") ?? true;

/** Chooses a model whenever the server has it. */
export function preferModel(name) {
  wanted = name;
  show();
}

const canChat = (card) => (card.task ?? "generate") === "generate";

function label(card) {
  const state = isDown ? "offline" : (STATES[card.state] ?? card.state ?? "loaded");
  return `${card.id} · ${state}${canChat(card) ? "" : " · cannot chat"}`;
}

function show() {
  const usable = cards.filter(canChat);
  const chosen =
    usable.find((card) => card.id === wanted) ??
    usable.find((card) => card.id === picker.value) ??
    usable.find((card) => card.state === "loaded") ??
    usable[0];
  // Options are changed in place, since new ones would close the list in the reader's hand.
  picker.length = cards.length;
  cards.forEach((card, index) => {
    const option = picker.options[index];
    setText(option, label(card));
    if (option.value !== card.id) option.value = card.id;
    option.disabled = !canChat(card);
  });
  if (picker.value !== chosen?.id) picker.value = chosen?.id ?? cards[0]?.id;
  byId("attach").hidden = !chosen || !takesImages();
  setText(byId("server-state"), describe(chosen));
}

function describe(chosen) {
  if (isDown) return "The server is not answering. This page goes on trying.";
  if (!chosen) return cards.length ? "None of this server's models can chat." : "";
  if (chosen.state === "loading") return `Loading ${chosen.id}…`;
  return chosen.state === "failed" ? `${chosen.id} failed to load: ${chosen.error}` : "";
}

export function askForKey() {
  keyForm.hidden = false;
  keyField.ariaInvalid = String(Boolean(key));
  const hint = /[^ -~]|^["']/.test(key) ? " Look for a quote or another stray character." : "";
  keyProblem.textContent = key ? `That key is wrong.${hint}` : "This server needs an API key.";
  keyField.focus();
}

async function refresh() {
  const number = ++numRefreshes;
  const result = await listModels(key).catch((error) => error);
  if (number !== numRefreshes) return;
  if (Array.isArray(result)) {
    cards = result;
    if (keyForm.contains(document.activeElement)) byId("message").focus();
    keyForm.hidden = true;
  } else if (result.status === 401) {
    askForKey();
  }
  show();
}

export async function followServer() {
  for (; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    if (document.hidden) continue;
    const wasDown = isDown;
    const metrics = await readMetrics().catch((error) => error);
    const hasFailed = metrics instanceof Error;
    isDown = hasFailed && !(metrics.status < 500); // A proxy may keep /metrics to itself.
    plot(hasFailed ? null : metrics);
    // A refused key is tried again only on a server that may be another one.
    if (!isDown && (keyForm.hidden || wasDown)) await refresh();
    else show();
  }
}

picker.addEventListener("change", () => preferModel(picker.value));
keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  key = keyField.value.trim();
  keyProblem.textContent = "";
  refresh();
});
