// Small pictures for a long list. A decoded photo takes 4 bytes a pixel, so one is decoded at a
// time, only rows near the window hold pixels, and the others keep a JPEG of some kilobytes.

import { drawable, paint } from "./photo.js";

const LONGEST_SIDE = 360;
const LARGE_BYTES = 500_000;
// Shrinking a photo as it is decoded is done off the thread that handles typing.
const SHRUNK = { resizeWidth: LONGEST_SIDE, resizeQuality: "high" };

const offCentre = (canvas) => Math.abs(canvas.getBoundingClientRect().top - innerHeight / 3);

export class Thumbnails {
  #pictures = new WeakMap(); // By canvas: {file, small, isNear}.
  #wanted = new Set(); // The canvases near the window that are still blank.
  #isDrawing = false;
  #observer = new IntersectionObserver((changes) => this.#see(changes), { rootMargin: "100% 0px" });

  watch(canvas, file) {
    this.#pictures.set(canvas, { file });
    this.#observer.unobserve(canvas); // So that a new file is drawn.
    this.#observer.observe(canvas);
  }

  clear() {
    this.#observer.disconnect();
    this.#wanted.clear();
  }

  async #see(changes) {
    for (const { target: canvas, isIntersecting } of changes) {
      this.#pictures.get(canvas).isNear = isIntersecting;
      if (isIntersecting) this.#wanted.add(canvas);
      else {
        this.#wanted.delete(canvas);
        canvas.width = canvas.height = 0;
      }
    }
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    while (this.#wanted.size) {
      const canvas = [...this.#wanted].reduce((a, b) => (offCentre(b) < offCentre(a) ? b : a));
      await this.#draw(canvas, this.#pictures.get(canvas));
      this.#wanted.delete(canvas);
    }
    this.#isDrawing = false;
  }

  async #draw(canvas, picture) {
    const blob = picture.small ?? picture.file;
    const bitmap = await drawable(blob, null, blob.size > LARGE_BYTES ? SHRUNK : {});
    if (!bitmap) return;
    paint(canvas, bitmap, LONGEST_SIDE);
    if (!picture.small) canvas.toBlob((small) => (picture.small = small), "image/jpeg", 0.85);
    if (!picture.isNear) canvas.width = canvas.height = 0; // It has scrolled past meanwhile.
  }
}
