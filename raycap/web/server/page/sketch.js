// The drawing area, for a pointer or the keyboard. Points are fractions of its side.

import { isTextField } from "./files.js";
import { recall, remember } from "./session.js";

// Line and wash, as in raycap's generated scenes.
const COLOURS = {
  black: ["#111111", "#6e6e6e"],
  red: ["#cf1322", "#f7665f"],
  orange: ["#ec6c00", "#ffab4d"],
  yellow: ["#d1b000", "#fff04d"],
  green: ["#188a35", "#7fd984"],
  blue: ["#1559d1", "#7db8ff"],
  purple: ["#7d26b8", "#c791ee"],
};
const LINE_WIDTH = 0.012;
const KEY_STEP = 0.02;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const distance = ([x, y], [u, v]) => Math.hypot(x - u, y - v);

/** Whether a stroke comes back to near its start, for its size. */
function isClosed(points) {
  const reach = points.reduce((most, point) => Math.max(most, distance(point, points[0])), 0);
  return points.length > 3 && distance(points[0], points.at(-1)) < reach / 4;
}

export class Sketch {
  #strokes = [];
  #history = [];
  #current = null;
  #pen = [0.5, 0.5];

  /** `parts` are the page's elements. `onChange` gets the drawing as a PNG, or null if blank. */
  constructor(parts, onChange) {
    this.parts = parts;
    this.onChange = onChange;
    this.#addColours();
    this.#followPointer(parts.canvas);
    parts.canvas.addEventListener("keydown", (event) => this.#key(event));
    parts.canvas.addEventListener("blur", () => this.#lift());
    parts.undo.addEventListener("click", () => this.#undo());
    parts.clear.addEventListener("click", () => {
      this.#commit([]);
      parts.undo.focus(); // Clear is disabled now, and would swallow every key.
    });
    document.addEventListener("keydown", (event) => {
      const command = (event.ctrlKey || event.metaKey) && !event.shiftKey && !event.altKey;
      if (!command || event.key.toLowerCase() !== "z" || parts.undo.hidden) return;
      if (isTextField(event.target)) return;
      event.preventDefault();
      this.#undo();
    });
    this.#draw();
    const strokes = recall("strokes") ?? [];
    this.#history = strokes.map((_, count) => strokes.slice(0, count));
    if (strokes.length) this.#set(strokes);
  }

  #addColours() {
    for (const [name, [ink]] of Object.entries(COLOURS)) {
      const input = document.createElement("input");
      Object.assign(input, {
        type: "radio",
        name: "colour",
        value: name,
        title: name,
        checked: name === "black",
      });
      input.setAttribute("aria-label", name);
      input.style.setProperty("--ink", ink);
      // Black is for line drawings, which have no wash.
      input.addEventListener("change", () => (this.parts.fill.checked = name !== "black"));
      this.parts.colours.append(input);
    }
  }

  #followPointer(canvas) {
    const move = (event) => {
      const { left, top, width, height } = canvas.getBoundingClientRect();
      this.#moveTo([(event.clientX - left) / width, (event.clientY - top) / height]);
    };
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button || !event.isPrimary) return;
      canvas.setPointerCapture(event.pointerId);
      this.#lift();
      move(event);
      this.#lower();
    });
    canvas.addEventListener(
      "pointermove",
      (event) => canvas.hasPointerCapture(event.pointerId) && move(event),
    );
    canvas.addEventListener("lostpointercapture", () => this.#lift());
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in ARROWS) {
      const step = KEY_STEP * (event.shiftKey ? 5 : 1);
      this.#moveTo(this.#pen.map((value, axis) => value + ARROWS[event.key][axis] * step));
    } else if (event.key === " " || event.key === "Enter") {
      if (!event.repeat) this.#current ? this.#lift() : this.#lower();
    } else {
      return;
    }
    event.preventDefault();
  }

  #moveTo(point) {
    this.#pen = point.map((value) => Math.max(0, Math.min(value, 1)));
    this.#current?.points.push(this.#pen);
    this.#draw();
  }

  #lower() {
    const [ink, wash] = COLOURS[this.parts.colours.querySelector(":checked").value];
    this.#current = { ink, wash: this.parts.fill.checked && wash, points: [this.#pen] };
    this.#draw();
  }

  #lift() {
    const stroke = this.#current;
    if (!stroke) return;
    this.#current = null;
    this.#commit([...this.#strokes, { ...stroke, filled: stroke.wash && isClosed(stroke.points) }]);
  }

  #commit(strokes) {
    this.#history.push(this.#strokes);
    this.#set(strokes);
  }

  #undo() {
    this.#lift();
    if (this.#history.length) this.#set(this.#history.pop());
  }

  #set(strokes) {
    remember("strokes", (this.#strokes = strokes), false); // It could crowd out a review.
    this.#draw();
    this.parts.undo.disabled = !this.#history.length;
    this.parts.clear.disabled = !strokes.length;
    if (!strokes.length) return this.onChange(null);
    this.parts.canvas.toBlob((blob) => strokes === this.#strokes && this.onChange(blob));
  }

  #draw() {
    const { canvas, pen } = this.parts;
    const context = canvas.getContext("2d");
    context.setTransform(canvas.width, 0, 0, canvas.height, 0, 0);
    Object.assign(context, {
      fillStyle: "#fff",
      lineWidth: LINE_WIDTH,
      lineCap: "round",
      lineJoin: "round",
    });
    context.fillRect(0, 0, 1, 1);
    for (const { ink, wash, filled, points } of [
      ...this.#strokes,
      ...(this.#current ? [this.#current] : []),
    ]) {
      context.beginPath();
      context.moveTo(points[0][0] - 1e-4, points[0][1]); // So that a single point leaves a dot.
      for (const point of points) context.lineTo(...point);
      if (filled) {
        context.closePath();
        context.fillStyle = wash;
        context.fill();
      }
      context.strokeStyle = ink;
      context.stroke();
    }
    [pen.style.left, pen.style.top] = this.#pen.map((value) => `${100 * value}%`);
    pen.classList.toggle("down", Boolean(this.#current));
  }
}
