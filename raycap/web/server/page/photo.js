// Getting a photo, by choosing, dropping or pasting it, and showing it.

const LONGEST_SIDE = 1600;

export function listenForFiles(input, buttons, onFile) {
  const take = (files) => files.length && onFile(files[0]);
  const dragging = (on) => document.body.classList.toggle("dragging", on);
  for (const button of buttons) button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    take(input.files);
    input.value = ""; // So that the same file can be chosen again.
  });
  document.addEventListener("paste", (event) => take(event.clipboardData.files));
  document.addEventListener("dragover", (event) => {
    event.preventDefault();
    dragging(true);
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || dragging(false));
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    dragging(false);
    take(event.dataTransfer.files);
  });
}

/** Upright and its first frame, as the server reads it. Null if this browser cannot read it. */
export const readPhoto = (file) => createImageBitmap(file).catch(() => null);

export function showPhoto(canvas, bitmap) {
  canvas.hidden = !bitmap;
  canvas.parentElement.style.setProperty("--shape", bitmap ? bitmap.width / bitmap.height : 1);
  if (!bitmap) return;
  const scale = Math.min(LONGEST_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  [canvas.width, canvas.height] = [bitmap.width, bitmap.height].map((side) =>
    Math.ceil(side * scale),
  );
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
}
