// The probability view: every token of a reply, shaded, and what else the model might have said.

import { byId, element } from "./dom.js";

const scoresOf = new WeakMap();

/** Null unless the bytes are whole characters. */
function decode(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(new Uint8Array(bytes));
  } catch {
    return null;
  }
}

function describe({ bytes, logprob }) {
  const text = decode(bytes);
  const hex = bytes.map((byte) => byte.toString(16).toUpperCase().padStart(2, "0"));
  const percent = 100 * Math.exp(logprob);
  const name = text === null ? `<${hex.join(" ")}>` : JSON.stringify(text);
  return `${name} ${percent < 0.1 ? "<0.1" : percent.toFixed(1)}%`;
}

function alternatives(drawn) {
  const others = drawn.top_logprobs.filter((other) => `${other.bytes}` !== `${drawn.bytes}`);
  const listed = [drawn, ...others].sort((a, b) => b.logprob - a.logprob);
  const chips = listed.map((score) => element(score === drawn ? "mark" : "span", {}, describe(score)));
  return element("p", {}, ...chips);
}

/** Shows the alternatives at a token's node, or nothing for null. */
export function choose(token) {
  document.querySelector(".chosen")?.classList.remove("chosen");
  token?.classList.add("chosen");
  byId("alternatives").replaceChildren(...(scoresOf.get(token) ?? []).map(alternatives));
  token?.scrollIntoView({ block: "nearest" });
}

function moveByKey(event) {
  const text = event.currentTarget;
  const chosen = text.querySelector(".chosen");
  const target = {
    ArrowRight: chosen ? chosen.nextSibling : text.firstChild,
    ArrowLeft: chosen ? chosen.previousSibling : text.lastChild,
    Home: text.firstChild,
    End: text.lastChild,
  }[event.key];
  if (!target) return;
  event.preventDefault();
  choose(target);
}

export class Tokens {
  node = element("div", {
    className: "tokens",
    tabIndex: 0,
    role: "group",
    ariaLabel: "Tokens. The arrow keys move through them",
    onkeydown: moveByKey,
    onclick: (event) => choose(event.target.closest(".token")),
  });
  #numShown = 0;

  /** `scores` only grows. The tokens that spell one character share a node, and the darkest shade. */
  show(scores) {
    for (const score of scores.slice(this.#numShown)) {
      const continuesCharacter = score.bytes[0] >> 6 === 0b10;
      const token =
        (continuesCharacter && this.node.lastChild) ||
        this.node.appendChild(element("span", { className: "token" }));
      const group = [...(scoresOf.get(token) ?? []), score];
      const doubt = 1 - Math.exp(Math.min(...group.map((each) => each.logprob)));
      scoresOf.set(token, group);
      token.textContent = decode(group.flatMap((each) => each.bytes)) ?? group.map((each) => each.token).join("");
      token.title = group.map(describe).join("\n");
      token.style.setProperty("--share", `${Math.round(80 * doubt)}%`);
    }
    this.#numShown = scores.length;
  }
}
