// Markdown as elements, built from markdown-it's tokens. No HTML is ever made or parsed, so a reply
// can have only the parser's own tags, and none of those loads anything.

import { copyButton, element, setChildren } from "./dom.js";
import highlighter from "./vendor/highlight.js";
import markdownit from "./vendor/markdown-it.js";

const LONGEST_HIGHLIGHTED = 20_000;

const parser = markdownit({ html: false, breaks: true, linkify: true });
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // Or `setup.py` would be an address.

/** Keeps a node in step with a text that grows. Blocks that have not changed stay as they are. */
export class Markdown {
  node = element("div", { className: "markdown" });
  #blocks = [];
  #text = "";

  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    const found = {};
    const lines = text.split(/\r\n?|\n/);
    const blocks = topLevel(parser.parse(text, found));
    const references = JSON.stringify(found.references); // A later line may define a link.
    this.#blocks = blocks.map((tokens, index) => {
      const source = [references, ...lines.slice(...tokens[0].map)].join("\n");
      const old = this.#blocks[index];
      return old?.source === source ? old : { source, node: build(tokens).firstChild };
    });
    setChildren(this.node, this.#blocks.map((block) => block.node));
  }
}

function topLevel(tokens) {
  const blocks = [];
  for (const token of tokens.filter((each) => each.type !== "reference_definition")) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks;
}

function build(tokens) {
  const open = [document.createDocumentFragment()];
  for (const token of tokens.filter((each) => !each.hidden)) {
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const node = element(token.tag);
  if (token.level === 0 && token.block) node.dir = "auto";
  if (token.tag === "ol") node.start = token.attrGet("start") ?? 1;
  if (token.tag === "table") node.tabIndex = 0; // It may scroll.
  node.style.textAlign = token.attrGet("style")?.split(":")[1] ?? "";
  return node;
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0]);
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    case "image": // Fetching it would tell its host whatever the model put into the address.
      return link(token.attrGet("src"), token.content ? `Image: ${token.content}` : "Image");
    default:
      return token.content;
  }
}

function link(href, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return element("span", {}, ...children);
  return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, ...children);
}

function codeBlock(text, language) {
  const code = element("code");
  if (text.length <= LONGEST_HIGHLIGHTED && highlighter.getLanguage(language)) {
    // Its documented result is a string of HTML. This is the tree that the string is made from.
    code.append(...highlighter.highlight(text, { language })._emitter.root.children.map(coloured));
  }
  if (code.textContent !== text) code.textContent = text;
  const bar = element("div", {}, element("span", {}, language), copyButton("Copy the code", () => text));
  return element("div", { className: "code" }, bar, element("pre", { tabIndex: 0, dir: "ltr" }, code));
}

function coloured(part) {
  if (typeof part === "string") return part;
  const className = `code-${part.scope?.split(".")[0]}`;
  return element("span", { className }, ...part.children.map(coloured));
}
