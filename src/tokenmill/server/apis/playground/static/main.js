// The conversation and its controls.

import { addTurn, messagesOf, newChat, receive, turnsOf } from "./chat.js";
import { announce, byId, complain, onEnter, setChildren, setText } from "./dom.js";
import { Attachments } from "./images.js";
import * as library from "./library.js";
import { showConversation } from "./panels.js";
import * as server from "./server.js";
import { areSettingsValid, readSettings, requestFor } from "./settings.js";
import { choose } from "./tokens.js";
import { TurnView, isEditing } from "./turn.js";

const DOUBLE_TAP_MS = 400;

const [log, message, send, files] = ["log", "message", "send", "files"].map(byId);
const attachments = new Attachments(byId("attachments"), message);
const views = new WeakMap();
/** By chat, the turn whose reply is coming. It goes on while another chat is open. */
const running = new Map();
let chat = newChat();
let frame = null;
let lastClickAt = -Infinity;

function viewOf(before, turn) {
  if (!views.has(turn)) {
    const actions = { ask: (question) => ask(before, question), move: (step) => move(before, step) };
    views.set(turn, new TurnView(turn, actions));
  }
  return views.get(turn);
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function draw({ toEnd = false } = {}) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  const [turns, run] = [turnsOf(chat), running.get(chat)];
  const nodes = turns.map((turn, index) => {
    const before = turns[index - 1] ?? chat;
    const view = viewOf(before, turn);
    view.show({ at: before.at, count: before.versions.length, isRunning: run?.turn === turn, isBusy: Boolean(run) });
    return view.node;
  });
  setChildren(log, nodes);
  setText(send, run ? "Stop" : "Send");
  if (isAtEnd || toEnd) log.scrollTop = log.scrollHeight;
}

/** Once a frame and not once a token, which would not keep up with a fast model. */
function drawSoon() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    draw();
  });
}

function drawList() {
  library.showList(chat, { open, remove });
  history.replaceState(null, "", library.isListed(chat) ? `#${chat.id}` : location.pathname);
}

/** Sends a message as the turn after `before`. False if it cannot go now. */
function ask(before, question) {
  if (running.has(chat) || !(question.text.trim() || question.images.length)) return false;
  if (!areSettingsValid()) return false;
  const turn = addTurn(before, question, server.chosenModel()?.id);
  viewOf(before, turn).showsTokens = readSettings().scores === "show";
  answer(chat, turn);
  complain("");
  choose(null);
  draw({ toEnd: true });
  // The button that was pressed may be gone. On a phone, the message box would raise the keyboard.
  if (document.activeElement === document.body) (matchMedia("(pointer: coarse)").matches ? log : message).focus();
  return true;
}

async function answer(own, turn) {
  const { reply } = turn;
  const controller = new AbortController();
  running.set(own, { turn, controller });
  library.remember(own);
  drawList();
  announce("Waiting for the reply");
  const error = await receive(reply, requestFor(reply.model, messagesOf(turnsOf(own))), {
    key: server.key,
    signal: controller.signal,
    contextLength: () => server.cardOf(reply.model)?.max_model_len,
    changed: drawSoon,
  });
  running.delete(own);
  if (library.isListed(own)) library.remember(own);
  draw();
  if (own === chat) announce(`${reply.content} ${reply.note}`);
  if (error?.status === 401) server.askForKey();
}

function move(before, step) {
  if (running.has(chat) || !before.versions[before.at + step]) return;
  before.at += step;
  library.remember(chat);
  choose(null);
  draw();
  views.get(before.versions[before.at]).node.querySelector(step < 0 ? ".earlier" : ".later").focus();
  announce(`Version ${before.at + 1} of ${before.versions.length}`);
}

function open(other) {
  chat = other;
  complain("");
  choose(null);
  showConversation();
  drawList();
  draw({ toEnd: true });
  message.focus();
}

function remove(other, title) {
  if (!confirm(`Delete the chat “${title}”?`)) return;
  running.get(other)?.controller.abort();
  library.forget(other);
  if (other === chat) chat = newChat();
  choose(null);
  drawList();
  draw();
  byId("show-chats").focus();
}

async function submit() {
  await attachments.settled();
  if (!ask(turnsOf(chat).at(-1) ?? chat, { text: message.value, images: attachments.images })) return;
  message.value = "";
  attachments.clear();
}

function stop() {
  running.get(chat)?.controller.abort();
}

function attach(chosen) {
  complain(server.takesImages() ? "" : `${server.chosenModel().id} takes no images.`);
  if (server.takesImages()) attachments.add(chosen);
}

onEnter(message, submit);
send.addEventListener("click", (event) => {
  // The second click of a double click would stop what the first has sent. Taps are not counted.
  const isSecond = event.detail > 1 || (event.pointerType === "touch" && event.timeStamp - lastClickAt < DOUBLE_TAP_MS);
  lastClickAt = event.timeStamp;
  if (!isSecond) (running.has(chat) ? stop : submit)();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) stop();
});
addEventListener("beforeunload", (event) => {
  const isWriting = message.value.trim() || attachments.images.length || isEditing();
  if (isWriting || running.size || library.hasUnkept()) event.preventDefault(); // The browser asks.
});
byId("new-chat").addEventListener("click", () => open(newChat()));

byId("attach").addEventListener("click", () => files.click());
files.addEventListener("change", () => {
  attach([...files.files]);
  files.value = "";
});
message.addEventListener("paste", (event) => {
  const { files: pasted, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside the text itself.
  if (!pasted.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...pasted]);
});
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // Or the browser would leave the page for the file.
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}

server.followServer();
const wanted = location.hash.slice(1);
const kept = await library.restore();
chat = kept.find(({ id }) => id === wanted) ?? chat;
drawList();
draw({ toEnd: true });
