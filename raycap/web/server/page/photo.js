// Reading a photo, and drawing it.

import { Refusal, patiently, preview } from "./api.js";

const LONGEST_SIDE = 1600;

/** A copy in memory. A browser reads a file anew for each request, and blames the network. */
export async function readFile(file, mostBytes) {
  if (file.size > mostBytes)
    throw new Refusal(`This file is larger than ${mostBytes / 1e6} MB. Choose a smaller one.`, 413);
  const content = await file.arrayBuffer().catch(() => {
    throw new Refusal("This file cannot be read. It may have been moved, changed or deleted.", 400);
  });
  return new Blob([content], { type: file.type });
}

/** Upright and its first frame. The server converts what this browser cannot draw. */
export const drawable = (blob, signal, options = {}) =>
  createImageBitmap(blob, options)
    .catch(async () => createImageBitmap(await patiently(() => preview(blob, signal), signal)))
    .catch(() => null);

export function showPhoto(canvas, bitmap) {
  canvas.hidden = !bitmap;
  canvas.parentElement.style.setProperty("--shape", bitmap ? bitmap.width / bitmap.height : 1);
  if (bitmap) paint(canvas, bitmap);
}

/** Sizes the canvas to the bitmap, and frees that. */
export function paint(canvas, bitmap, longestSide = LONGEST_SIDE) {
  const scale = Math.min(longestSide / Math.max(bitmap.width, bitmap.height), 1);
  [canvas.width, canvas.height] = [bitmap.width, bitmap.height].map((side) =>
    Math.ceil(side * scale),
  );
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.fillStyle = "#fff"; // What the encoder puts behind a transparent image.
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
}
