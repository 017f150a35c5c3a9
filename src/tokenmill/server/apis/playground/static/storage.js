// What stays in the browser, and only if the reader asks: chats in IndexedDB, whose room suits
// images, and settings in localStorage. That the settings are there means that the reader has asked.

const NAME = `tokenmill ${location.pathname}`;

export function savedSettings() {
  try {
    return JSON.parse(localStorage.getItem(NAME));
  } catch {
    return null; // The browser allows no storage.
  }
}

export function saveSettings(settings) {
  localStorage.setItem(NAME, JSON.stringify(settings));
}

export async function forgetAll() {
  localStorage.removeItem(NAME);
  await withChats("readwrite", (chats) => chats.clear());
}

export const loadChats = () => withChats("readonly", (chats) => chats.getAll());
export const saveChat = (chat) => withChats("readwrite", (chats) => chats.put(chat));
export const forgetChat = (chat) => withChats("readwrite", (chats) => chats.delete(chat.id));

let database;

async function withChats(mode, act) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open(NAME);
    opening.onupgradeneeded = () => opening.result.createObjectStore("chats", { keyPath: "id" });
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction("chats", mode);
  const request = act(transaction.objectStore("chats"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}
