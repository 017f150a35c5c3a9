// Small helpers. Text enters the page only as text nodes: the policy refuses any string as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

/** Leaves alone the children that stay, which so keep their focus, selection and scrolling. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** A live region would say its text again if it were set again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** For screen readers. */
export function announce(text) {
  byId("announcement").textContent = text;
}

export function complain(text) {
  byId("problem").textContent = text;
}

export function copyButton(ariaLabel, getText) {
  const copy = async () => {
    const result = await writeClipboard(getText()).then(() => "Copied", () => "Not copied");
    node.textContent = result;
    announce(result);
    setTimeout(() => (node.textContent = "Copy"), 1500);
  };
  const node = button("Copy", copy, { ariaLabel });
  return node;
}

async function writeClipboard(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that comes over plain HTTP from another machine has only the older way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!isCopied) throw new Error("The browser refused to copy");
}

/** A touch keyboard has no Shift+Enter, so there Enter breaks the line. */
export function onEnter(textarea, action) {
  textarea.addEventListener("keydown", (event) => {
    // Safari ends a composition before the keydown of the Enter that ended it, which has code 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    action();
  });
}
