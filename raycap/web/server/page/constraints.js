// A field for each of the constraints that the model can hold to.

import { recall, remember } from "./session.js";

const LISTS = ["ban", "require"];

export class Constraints {
  /** As last confirmed, with Enter or by leaving a field. Half a word is no constraint. */
  settings = {};
  #inputs;

  constructor(card, names, onChange) {
    const all = [...card.querySelectorAll("input")];
    this.#inputs = all.filter(({ name }) => names.includes(name));
    for (const input of all) input.parentElement.hidden = !names.includes(input.name);
    for (const input of this.#inputs) input.value = recall("constraints")?.[input.name] ?? "";
    card.hidden = !names.length;
    card.open = this.#read(card) > 0;
    // A field of one line would turn a pasted column of words into one long phrase.
    card.addEventListener("paste", (event) => {
      const lines = event.clipboardData.getData("text/plain").trim().split(/\s*[\r\n]\s*/);
      if (lines.length < 2 || !LISTS.includes(event.target.name)) return;
      event.preventDefault();
      document.execCommand("insertText", false, lines.join(", ")); // As if typed, with Undo.
    });
    card.addEventListener("change", () => {
      this.#read(card);
      remember("constraints", this.settings);
      onChange();
    });
  }

  #read(card) {
    const given = this.#inputs.filter(({ value }) => value.trim());
    this.settings = Object.fromEntries(given.map(({ name, value }) => [name, value.trim()]));
    card.querySelector("summary small").textContent = given.length ? `${given.length} set` : "";
    return given.length;
  }
}
