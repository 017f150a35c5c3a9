// Images that go with a message, as data URLs.

import { button, complain, element } from "./dom.js";

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp"];
/** Every turn sends the chat's images again, and a photo from a phone would soon fill a request. */
const MOST_BYTES = 2 ** 20;
const LONGEST_SIDE = 2048;

async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= MOST_BYTES && SENT_AS_THEY_ARE.includes(file.type)) {
    return new Promise((resolve, onerror) => {
      const onload = (event) => resolve(event.target.result);
      Object.assign(new FileReader(), { onload, onerror }).readAsDataURL(file);
    });
  }
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "#fff", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

export function thumbnail({ name, url }) {
  return element("li", {}, element("img", { src: url, alt: name }));
}

/** The images of a message that is being written. `field` gets the focus when one is removed. */
export class Attachments {
  #images = new Map();
  #reading = Promise.resolve();

  constructor(list, field, images = []) {
    Object.assign(this, { list, field });
    images.forEach((image) => this.#show(image));
  }

  get images() {
    return [...this.#images.values()];
  }

  add(files) {
    for (const file of files) {
      this.#reading = this.#reading
        .then(async () => this.#show({ name: file.name, url: await readImage(file) }))
        .catch(() => complain(`${file.name} is not an image that this browser can read.`));
    }
  }

  /** Resolves once every file that was added has been read. */
  settled() {
    return this.#reading;
  }

  clear() {
    this.#images.clear();
    this.list.replaceChildren();
  }

  #show(image) {
    const item = this.list.appendChild(thumbnail(image));
    const remove = () => {
      this.#images.delete(item);
      item.remove();
      this.field.focus();
    };
    item.append(button("×", remove, { ariaLabel: `Remove ${image.name}` }));
    this.#images.set(item, image);
  }
}
