// One reply on the page. Whatever the model wrote enters it only through `textContent`.

const alternatives = document.getElementById("alternatives");
const scores = new WeakMap();

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function describe({ token, logprob }) {
  const percent = 100 * Math.exp(logprob);
  return `${JSON.stringify(token)} ${percent < 0.1 ? "<0.1" : percent.toFixed(1)}%`;
}

/** Shows what else the model might have said at a token, or nothing for null. */
export function choose(token) {
  document.querySelector(".chosen")?.classList.remove("chosen");
  token?.classList.add("chosen");
  const drawn = scores.get(token);
  const others = drawn?.top_logprobs.filter((other) => `${other.bytes}` !== `${drawn.bytes}`);
  const listed = drawn ? [drawn, ...others].sort((a, b) => b.logprob - a.logprob) : [];
  alternatives.replaceChildren(
    ...listed.map((score) => element("span", score === drawn ? "drawn" : "", describe(score))),
  );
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

/**
 * Splits text into [piece, score]. The server holds text back, for a character's last byte or a
 * possible marker, so a piece may span several tokens. It then has the least likely one's score.
 */
function align(text, pending) {
  for (let first = pending.length - 1; first >= 0; first--) {
    const tail = pending.slice(first);
    const spelt = tail.map((score) => score.token).join("");
    if (spelt === text) return tail.map((score) => [score.token, score]);
    if (spelt.length > text.length) break;
  }
  return [[text, pending.toSorted((a, b) => a.logprob - b.logprob)[0]]];
}

export class Reply {
  node = element("article", "assistant");
  #reasoning = element("div", "reasoning");
  #text = element("div", "text");
  #footer = element("footer", "");
  #pending = [];
  #started = performance.now();
  #firstAt = null;
  #numTokens = null;
  #finishReason = null;

  constructor() {
    this.node.append(this.#reasoning, this.#text, this.#footer);
    this.node.setAttribute("aria-busy", "true");
    this.#text.tabIndex = 0;
    this.#text.addEventListener("keydown", moveByKey);
    this.#text.addEventListener("click", (event) => choose(event.target.closest(".token")));
  }

  get content() {
    return this.#text.textContent;
  }

  get isEmpty() {
    return !this.content && !this.#reasoning.textContent;
  }

  add(chunk) {
    this.#numTokens = chunk.usage?.completion_tokens ?? this.#numTokens;
    const [choice] = chunk.choices;
    if (!choice) return;
    this.#finishReason = choice.finish_reason;
    this.#pending.push(...(choice.logprobs?.content ?? []));
    const { reasoning, content } = choice.delta;
    if (reasoning) this.#write(this.#reasoning, reasoning);
    if (content) this.#write(this.#text, content);
  }

  /** `note` says why the reply ended, if the model did not end it. */
  finish(note) {
    const facts = [];
    if (this.#numTokens !== null) facts.push(`${this.#numTokens} tokens`);
    if (this.#firstAt !== null) {
      facts.push(`first after ${Math.round(this.#firstAt - this.#started)} ms`);
      const seconds = (performance.now() - this.#firstAt) / 1000;
      if (this.#numTokens > 1) facts.push(`${((this.#numTokens - 1) / seconds).toFixed(1)} tokens/s`);
    }
    if (note || this.#finishReason === "length") facts.push(note || "cut at the token limit");
    this.#footer.textContent = facts.join(" · ");
    this.node.setAttribute("aria-busy", "false");
  }

  #write(parent, text) {
    this.#firstAt ??= performance.now();
    for (const [piece, score] of align(text, this.#pending.splice(0))) {
      const token = parent.appendChild(element("span", "token", piece));
      if (!score) continue;
      scores.set(token, score);
      token.title = describe(score);
      token.style.setProperty("--share", `${Math.round(80 * (1 - Math.exp(score.logprob)))}%`);
    }
  }
}
