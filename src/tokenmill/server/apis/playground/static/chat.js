// A chat as plain data, and asking the server for a reply.
//
// A chat and each of its turns have `versions` of the turn that follows, of which the one `at` is
// shown. An edit or a retry adds a version, so it loses nothing.

import { streamChat } from "./api.js";

const CURE = "Start a new chat, or edit an earlier message to go on from there.";

export function newChat() {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 8);
  return { id, updated: 0, versions: [], at: 0 };
}

export function turnsOf(chat) {
  const turns = [];
  for (let turn = chat; (turn = turn.versions[turn.at]); ) turns.push(turn);
  return turns;
}

export const isBlank = ({ reply }) => !reply.content && !reply.reasoning;

/** Adds a turn after `before`, which is a chat or a turn. */
export function addTurn(before, { text, images }, model) {
  // Until the reply ends, `note` has what is true of a chat that is stored meanwhile.
  const reply = { model, content: "", reasoning: "", scores: [], facts: "", note: "Interrupted." };
  const turn = { text, images, reply, versions: [], at: 0 };
  const old = before.versions[before.at];
  const isRepeated = old?.text === text && old.images === images;
  if (isRepeated && isBlank(old) && !old.versions.length) before.versions[before.at] = turn;
  else before.at = before.versions.push(turn) - 1;
  return turn;
}

/** An earlier message that got no answer is left out: many templates need the roles to alternate. */
export function messagesOf(turns) {
  return turns.flatMap(({ text, images, reply }, index) => {
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    if (text) parts.push({ type: "text", text });
    const question = { role: "user", content: images.length ? parts : text };
    if (index === turns.length - 1) return [question];
    return reply.content ? [question, { role: "assistant", content: reply.content }] : [];
  });
}

/** Fills `reply` as the answer comes, calling `changed` each time. Returns any error. */
export async function receive(reply, request, { key, signal, contextLength, changed }) {
  const startedAt = performance.now();
  let firstAt, usage, finishReason;
  try {
    for await (const chunk of streamChat(request, key, signal)) {
      usage = chunk.usage ?? usage;
      const [choice] = chunk.choices;
      if (!choice) continue;
      firstAt ??= performance.now();
      finishReason = choice.finish_reason ?? finishReason;
      reply.content += choice.delta.content ?? "";
      reply.reasoning += choice.delta.reasoning ?? "";
      reply.scores.push(...(choice.logprobs?.content ?? []));
      changed();
    }
  } catch (error) {
    reply.note = signal.aborted ? "Stopped." : explain(error);
    reply.hasFailed = !signal.aborted;
    return error;
  }
  const [numTokens, seconds] = [usage.completion_tokens, (performance.now() - firstAt) / 1000];
  const [used, limit] = [usage.total_tokens, contextLength()];
  reply.facts = [
    `${numTokens.toLocaleString("en")} token${numTokens === 1 ? "" : "s"}`,
    `first after ${Math.round(firstAt - startedAt).toLocaleString("en")} ms`,
    numTokens > 1 && seconds > 0 && `${((numTokens - 1) / seconds).toFixed(1)} tokens/s`,
    limit && `context ${Math.ceil((100 * used) / limit)}% full`,
  ].filter(Boolean).join(" · ");
  if (finishReason === "abort") reply.note = "The server stopped this reply.";
  else if (finishReason !== "length") reply.note = reply.content ? "" : "The model gave no answer.";
  else if (limit && used >= limit) reply.note = `This chat is full: the model holds ${limit.toLocaleString("en")} tokens. ${CURE}`;
  else if (numTokens === request.max_tokens) reply.note = "Cut at Max tokens. Raise that in the settings, and retry.";
  else reply.note = `The server allows no longer reply, or its cache holds no longer chat. ${CURE}`;
}

function explain(error) {
  if (error.status === 401) return "Not sent: the server wants its API key.";
  if (error.code === "context_length_exceeded") {
    const cause = error.message.replace(` (${error.code})`, "");
    return `This chat is full, or this message is too long. ${cause}. ${CURE}`;
  }
  return error instanceof TypeError ? "No answer from the server." : error.message;
}
