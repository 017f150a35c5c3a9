// The list of chats. They last as long as the page, unless the reader keeps them in the browser.

import { turnsOf } from "./chat.js";
import { button, byId, complain, element } from "./dom.js";
import { preferModel } from "./server.js";
import { readSettings, writeSettings } from "./settings.js";
import * as storage from "./storage.js";

const keep = byId("keep");
const chats = new Set();
let hasFailed = false;

/** Another tab may have changed it, so this does not ask the checkbox. */
const isKeeping = () => storage.savedSettings() !== null;

async function storing(action) {
  try {
    await action();
  } catch (error) {
    hasFailed = true;
    complain(`This browser cannot keep chats: ${error.message || error.name}`);
  }
  keep.checked = isKeeping();
}

function saveSettings() {
  storage.saveSettings({ ...readSettings(), model: byId("model").value });
}

/** Lists a chat that is new or has changed. */
export function remember(chat) {
  chat.updated = Date.now();
  chats.add(chat);
  if (isKeeping()) storing(() => storage.saveChat(chat));
}

export function forget(chat) {
  chats.delete(chat);
  if (isKeeping()) storing(() => storage.forgetChat(chat));
}

export const isListed = (chat) => chats.has(chat);

/** Whether some chat is only in this page: it is not to be kept, or the browser could not keep it. */
export const hasUnkept = () => chats.size > 0 && (!isKeeping() || hasFailed);

export function showList(current, { open, remove }) {
  const items = [...chats].sort((a, b) => b.updated - a.updated).map((chat) => {
    const [{ text, images }] = turnsOf(chat);
    const title = text.trim().slice(0, 80) || images[0].name;
    const opener = button(title, () => open(chat), { dir: "auto", ariaCurrent: String(chat === current) });
    return element("li", {}, opener, button("×", () => remove(chat, title), { ariaLabel: `Delete ${title}` }));
  });
  byId("chat-list").replaceChildren(...items);
}

/** Brings back what was kept, and returns the chats. */
export async function restore() {
  await storing(async () => {
    const settings = storage.savedSettings();
    if (!settings) return;
    writeSettings(settings);
    preferModel(settings.model);
    for (const chat of await storage.loadChats()) chats.add(chat);
  });
  return [...chats];
}

keep.addEventListener("change", () =>
  storing(async () => {
    if (!keep.checked) return storage.forgetAll();
    saveSettings();
    await Promise.all([...chats].map(storage.saveChat));
  }),
);
for (const id of ["settings", "model"]) {
  byId(id).addEventListener("input", () => isKeeping() && storing(saveSettings));
}
addEventListener("storage", () => (keep.checked = isKeeping()));
