// The two panels beside the conversation. On a narrow screen, an open one takes its place.

import { byId } from "./dom.js";

const narrow = matchMedia("(max-width: 46rem)");
const wide = matchMedia("(min-width: 70rem)");
const PANELS = ["chats", "side"];

function set(id, isOpen) {
  byId(id).hidden = !isOpen;
  byId(`show-${id}`).ariaExpanded = String(isOpen);
}

export function openPanel(id) {
  if (!wide.matches) PANELS.forEach((other) => set(other, false));
  set(id, true);
}

export function showConversation() {
  if (narrow.matches) PANELS.forEach((id) => set(id, false));
}

function reset() {
  PANELS.forEach((id) => set(id, wide.matches));
}

for (const id of PANELS) {
  byId(`show-${id}`).addEventListener("click", () => (byId(id).hidden ? openPanel(id) : set(id, false)));
}
wide.addEventListener("change", reset);
reset();
