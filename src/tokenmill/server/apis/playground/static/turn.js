// One turn on the page: a message, which can be edited, and its reply.

import { isBlank } from "./chat.js";
import { button, copyButton, element, onEnter, setChildren, setText } from "./dom.js";
import { Attachments, thumbnail } from "./images.js";
import { Markdown } from "./markdown.js";
import { Tokens, choose } from "./tokens.js";

/** The views that have an unsent edit, in any chat or version. */
const editing = new Set();
export const isEditing = () => editing.size > 0;

export class TurnView {
  node = element("div", { className: "turn" });
  showsTokens = false;
  #turn;
  #actions;
  #state;

  #question = element("article", { className: "user", ariaLabel: "You" });
  #editor = null;
  #draft = null;
  #edit = button("Edit", () => this.#openEditor(), { className: "edit" });
  #earlier = button("‹", () => this.#actions.move(-1), { className: "earlier", ariaLabel: "Previous version" });
  #later = button("›", () => this.#actions.move(1), { className: "later", ariaLabel: "Next version" });
  #version = element("span");
  #questionBar = element("div", { className: "actions" });

  #answer = element("article", { className: "assistant", ariaLabel: "Reply" });
  #content = new Markdown();
  #thoughts = new Markdown();
  #summary = element("summary");
  #reasoning = element("details", { ontoggle: () => this.show() }, this.#summary, this.#thoughts.node);
  #tokens = new Tokens();
  #note = element("p", { className: "note" });
  #copy = copyButton("Copy the reply", () => this.#turn.reply.content);
  #retry = button("Retry", () => this.#actions.ask(this.#turn));
  #toggle = button("Probabilities", () => this.#toggleTokens());
  #facts = element("span", { className: "facts" });
  #answerBar = element("div", { className: "actions" });

  /** `actions.ask(message)` adds a version of this turn, and `actions.move(step)` shows another. */
  constructor(turn, actions) {
    this.#turn = turn;
    this.#actions = actions;
    if (turn.images.length) {
      this.#question.append(element("ul", { className: "images" }, ...turn.images.map(thumbnail)));
    }
    if (turn.text) this.#question.append(element("p", {}, turn.text));
  }

  /** `state` has the turn's place among its versions, and whether it or any other reply runs. */
  show(state = this.#state) {
    const { at, count, isRunning, isBusy } = (this.#state = state);
    setText(this.#version, `${at + 1} of ${count}`);
    this.#earlier.ariaDisabled = String(isBusy || at === 0);
    this.#later.ariaDisabled = String(isBusy || at === count - 1);
    this.#edit.disabled = this.#retry.disabled = isBusy;
    const pager = count > 1 ? [this.#earlier, this.#version, this.#later] : [];
    setChildren(this.#questionBar, [...pager, this.#edit]);
    this.#showReply(isRunning);
    const question = this.#editor ? [this.#editor] : [this.#question, this.#questionBar];
    setChildren(this.node, [...question, this.#answer]);
  }

  #showReply(isRunning) {
    const { content, reasoning, scores, note, hasFailed, model, facts } = this.#turn.reply;
    const showsTokens = this.showsTokens && scores.length > 0;
    if (showsTokens) this.#tokens.show(scores);
    else this.#content.show(content);
    if (this.#reasoning.open) this.#thoughts.show(reasoning);
    setText(this.#summary, isRunning && !content ? "Thinking…" : "Reasoning");
    setText(this.#note, note);
    setText(this.#facts, [model?.split("/").at(-1), facts].filter(Boolean).join(" · "));
    this.#note.classList.toggle("failed", Boolean(hasFailed));
    this.#toggle.ariaPressed = String(showsTokens);
    this.#answer.ariaBusy = String(isRunning);
    const controls = [content && this.#copy, this.#retry, scores.length && this.#toggle];
    setChildren(this.#answerBar, [...controls, !isBlank(this.#turn) && this.#facts].filter(Boolean));
    const body = showsTokens ? [this.#tokens.node] : [reasoning && this.#reasoning, this.#content.node];
    setChildren(this.#answer, [...body, !isRunning && note && this.#note, this.#answerBar].filter(Boolean));
  }

  #toggleTokens() {
    this.showsTokens = !this.showsTokens;
    choose(null);
    this.show();
    if (this.showsTokens) this.#tokens.node.focus({ preventScroll: true });
  }

  #openEditor() {
    const { text, images } = this.#draft ?? this.#turn;
    const field = element("textarea", { value: text, ariaLabel: "Edit your message", dir: "auto" });
    const attachments = new Attachments(element("ul", { className: "images" }), field, images);
    const written = () => ({ text: field.value, images: attachments.images });
    const close = (draft = null) => {
      this.#draft = draft;
      if (!draft || draft.text === this.#turn.text) editing.delete(this);
      this.#editor = null;
      this.show();
      this.#edit.focus();
    };
    const send = () => {
      if (this.#actions.ask(written())) close();
    };
    const onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      close(written()); // Escape also stops a reply, so it may not be meant for this.
    };
    onEnter(field, send);
    const buttons = [button("Cancel", () => close()), button("Send", send, { className: "primary" })];
    this.#editor = element("div", { className: "editor", onkeydown }, attachments.list, field, ...buttons);
    editing.add(this);
    this.show();
    field.focus();
  }
}
