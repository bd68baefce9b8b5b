// Images that go with a question. Each is `{ name, url }`, and its URL holds the file itself.

import { element } from "../dom.js";
import { iconButton } from "../icons.js";

export const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
/** The server's limit. */
const LARGEST_MIB = 20;

export const isImageUrl = (url) =>
  IMAGE_TYPES.some((type) => url.startsWith(`data:${type};base64,`));

/** Throws, in words for the user, if the file is no image that the server would take. */
export async function readImage(file) {
  const { name } = file;
  if (!IMAGE_TYPES.includes(file.type))
    throw new Error(`${name} is not a PNG, JPEG, WebP or GIF image.`);
  if (file.size > LARGEST_MIB * 2 ** 20) throw new Error(`${name} is over ${LARGEST_MIB} MiB.`);
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  try {
    await element("img", { src: reader.result ?? "" }).decode();
  } catch {
    throw new Error(`${name} cannot be read as an image.`);
  }
  return { name, url: reader.result };
}

/** With `onRemove`, each has a button for that. */
export const thumbnails = (images, onRemove) =>
  images.map((image) =>
    element(
      "div",
      { className: "thumbnail" },
      element("img", { src: image.url, alt: image.name }),
      ...(onRemove ? [iconButton("close", `Remove ${image.name}`, () => onRemove(image))] : []),
    ),
  );
