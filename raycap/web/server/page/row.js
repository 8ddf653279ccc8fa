// One image of the list: the model's caption, and what a person has made of it.

import { showConfidence } from "./confidence.js";

const oneLine = (text) => text.replace(/\s+/g, " ").trim();

export class Row {
  found = null; // The server's answer.
  settings = null; // Those that it was asked with, as JSON.
  error = null;
  key = null; // Of the server's cached features.
  edit = null;
  #undone = null; // The edit that Undo has put aside.
  #mostCharacters = Infinity;

  constructor({ file, path }, number, onChange, onEnlarge) {
    this.element = document.getElementById("row").content.firstElementChild.cloneNode(true);
    const parts = [...this.element.querySelectorAll("[data-part]")];
    this.parts = Object.fromEntries(parts.map((part) => [part.dataset.part, part]));
    Object.assign(this, { file, path });
    const { name, text, confidence, note, keep, undo, enlarge } = this.parts;
    name.htmlFor = text.id = `caption-${number}`;
    [confidence.id, note.id] = [`confidence-${number}`, `note-${number}`];
    text.setAttribute("aria-describedby", `${confidence.id} ${note.id}`);
    const listen = (part, event, change) =>
      part.addEventListener(event, () => {
        change?.();
        this.show();
        onChange(this);
      });
    listen(text, "input", () => {
      this.edit = text.value === (this.found?.caption ?? "") ? null : text.value;
      this.#undone = null;
    });
    listen(undo, "click", () => ([this.edit, this.#undone] = [this.#undone, this.edit]));
    listen(keep, "change");
    enlarge.addEventListener("click", () => onEnlarge(this));
  }

  get isKept() {
    return this.parts.keep.checked;
  }

  get caption() {
    return oneLine(this.edit ?? this.found?.caption ?? "");
  }

  get isSaved() {
    return this.isKept && Boolean(this.caption);
  }

  /** The model's confidence says nothing of a person's caption. */
  get confidence() {
    return this.edit === null ? this.found?.confidence : undefined;
  }

  /** Failures first, then by confidence, then those that wait. An edit does not move a row. */
  get rank() {
    return this.error ? -1 : (this.found?.confidence ?? 2);
  }

  /** Whether captioning it with `settings`, as JSON, could change what is saved. */
  needs(settings) {
    return this.isKept && this.edit === null && this.settings !== settings;
  }

  restore({ edit, isKept }) {
    [this.edit, this.parts.keep.checked] = [edit, isKept];
  }

  setName(name) {
    const { keep, enlarge } = this.parts;
    this.parts.name.textContent = this.name = name;
    [keep.ariaLabel, enlarge.ariaLabel] = [`Keep ${name}`, `Enlarge ${name}`];
  }

  setMostCharacters(most) {
    this.#mostCharacters = most;
    this.show();
  }

  show() {
    const { text, confidence, note, undo } = this.parts;
    const isEdited = this.edit !== null;
    const wanted = this.edit ?? this.found?.caption ?? "";
    if (text.value !== wanted) text.value = wanted; // Setting it would move the cursor.
    text.placeholder = this.found || this.error ? "Write a caption" : "Not captioned yet";
    showConfidence(confidence, isEdited ? null : this.found);
    if (isEdited) confidence.textContent = "Corrected";
    undo.hidden = !this.found || (!isEdited && this.#undone === null);
    undo.textContent = isEdited ? "Undo correction" : "Redo correction";
    note.textContent = this.#note();
    this.element.classList.toggle("left-out", !this.isKept);
  }

  #note() {
    if (!this.isKept) return "";
    const [length, most] = [[...this.caption].length, this.#mostCharacters];
    if (this.error && this.edit === null)
      return this.error.message + (this.found ? " This is its earlier caption." : "");
    if (this.edit !== null && !length) return "Without a caption, it is not saved.";
    return length > most ? `${length} characters, of at most ${most}.` : "";
  }
}
