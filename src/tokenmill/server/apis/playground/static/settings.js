// The settings form, and the request that it makes of a conversation.

import { byId } from "./dom.js";
import { openPanel } from "./panels.js";

const NUM_ALTERNATIVES = 5;
const form = byId("settings");

export const readSettings = () => Object.fromEntries(new FormData(form));

export function writeSettings(settings) {
  for (const field of form.elements) field.value = settings[field.name] ?? "";
}

/** If they are not, it shows which. */
export function areSettingsValid() {
  if (!form.checkValidity()) openPanel("side");
  return form.reportValidity();
}

export function requestFor(model, messages) {
  const { system, thinking, scores, ...numbers } = readSettings();
  const given = Object.entries(numbers).filter(([, text]) => text !== "");
  return {
    model,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries(given.map(([name, text]) => [name, Number(text)])),
    ...(thinking && { chat_template_kwargs: { enable_thinking: thinking === "on" } }),
    ...(scores !== "off" && { logprobs: true, top_logprobs: NUM_ALTERNATIVES }),
  };
}
