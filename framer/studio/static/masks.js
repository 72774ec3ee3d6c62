// Region masks. A mask is a PNG data URL, white inside the region, with the image's aspect ratio at any resolution.

import { createHtml } from "./dom.js";

const MAX_MASK_SIDE = 2048;
const INSIDE_THRESHOLD = 127; // 8-bit level
const RGBA_CHANNELS = 4;

async function decodeMask(mask) {
  const image = createHtml("img", { src: mask });
  await image.decode();
  return image;
}

function createBlackContext(width, height) {
  const context = createHtml("canvas", { width, height }).getContext("2d", { willReadFrequently: true });
  context.fillRect(0, 0, width, height);
  return context;
}

export async function maskContainsPoint(mask, point, imageSize) {
  const image = await decodeMask(mask);
  const x = Math.floor(((point[0] + 0.5) * image.width) / imageSize[0]);
  const y = Math.floor(((point[1] + 0.5) * image.height) / imageSize[1]);
  const context = createBlackContext(1, 1);
  context.drawImage(image, -x, -y);
  return context.getImageData(0, 0, 1, 1).data[0] > INSIDE_THRESHOLD;
}

/** The union of `masks`, at the resolution of the first. */
export async function computeMaskUnion(masks) {
  const images = await Promise.all(masks.map(decodeMask));
  const { width, height } = images[0];
  const context = createBlackContext(width, height);
  context.globalCompositeOperation = "lighten";
  for (const image of images) context.drawImage(image, 0, 0, width, height);
  return context.canvas.toDataURL();
}

/** Scale `mask` to `maskSize`, centered in an image of `imageSize`. Null if no part of the region is in that image. */
export async function resizeMask(mask, imageSize, maskSize) {
  const scale = Math.min(1, MAX_MASK_SIDE / Math.max(...imageSize));
  const [width, height] = imageSize.map((length) => Math.round(length * scale));
  const [maskWidth, maskHeight] = maskSize.map((length) => Math.round(length * scale));
  const context = createBlackContext(width, height);
  context.drawImage(await decodeMask(mask), (width - maskWidth) / 2, (height - maskHeight) / 2, maskWidth, maskHeight);
  const { data } = context.getImageData(0, 0, width, height);
  const hasInsidePixel = data.some((level, index) => index % RGBA_CHANNELS === 0 && level > INSIDE_THRESHOLD);
  return hasInsidePixel ? context.canvas.toDataURL() : null;
}
