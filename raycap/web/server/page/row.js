// One caption in the list: its box and buttons, and the other captions that it could be instead.

import { showConfidence } from "./confidence.js";
import { areSame } from "./decision.js";

const cloneOf = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
let rowsMade = 0;

export class Row {
  number = rowsMade++;
  current = null; // The person's caption that the photo has now, as {text, place}.
  settings = null; // Those that the draft was asked with, as JSON.
  table = null; // The last loaded table that had this row.
  formerIds = []; // Of stored versions that were merged into this one.
  parts = null;
  #element = null;
  #undone = null; // The edit that Undo has put aside.
  #others = "";

  constructor(photo, decision) {
    Object.assign(this, { photo, decision });
  }

  /** Made when it is first shown, as an audit may have many thousand rows. */
  get element() {
    if (!this.#element) this.#build();
    return this.#element;
  }

  /** Whether the photo has a person's caption that the reviewer's words were not meant for. */
  get isInConflict() {
    const { current, decision } = this;
    return Boolean(current) && !decision.isDropped && !areSame(current.text, decision.existing);
  }

  get isDoubtful() {
    return this.isInConflict || this.decision.aside.length > 0;
  }

  /** Failures, doubts, an audit's scores, confidences, and then the rest. An edit moves no row. */
  get rank() {
    const { cells, draft, existing } = this.decision;
    if (this.photo.error) return -5;
    if (this.isDoubtful) return -4;
    const score = parseFloat(cells.score?.replace(",", "."));
    if (existing && Math.abs(score) < 1.5) return score - 2;
    return draft?.confidence ?? 2;
  }

  needs(settings) {
    return !this.decision.isMade && this.settings !== settings;
  }

  /** With the model's answer to `settings`. */
  offer(found, settings) {
    if (!this.decision.isMade) this.settings = settings;
    this.decision.offer(found);
  }

  replace(decision) {
    Object.assign(this, { decision, settings: null });
  }

  merge(other) {
    const ids = [this.decision.id, other.id];
    this.decision = this.decision.merged(other);
    this.formerIds.push(...ids.filter((id) => id && id !== this.decision.id));
    this.table = other.table ?? this.table;
    this.show();
  }

  /** What the reviewer has written becomes a correction of the photo's current caption. */
  startFromCurrent() {
    const { approved, caption, isCorrected } = this.decision;
    const edit = approved || isCorrected ? caption : null;
    Object.assign(this.decision, { existing: this.current.text, edit, approved: false });
  }

  showPicture() {
    const { file, list } = this.photo;
    if (this.parts && file) list.thumbnails.watch(this.parts.thumbnail, file);
  }

  #change(fields) {
    Object.assign(this.decision, fields);
    this.photo.list.changed([this]);
  }

  #build() {
    this.#element = cloneOf("row");
    const parts = [...this.#element.querySelectorAll("[data-part]")];
    this.parts = Object.fromEntries(parts.map((part) => [part.dataset.part, part]));
    const { name, text, confidence, note, keep, approve, undo, enlarge } = this.parts;
    name.htmlFor = text.id = `caption-${this.number}`;
    [confidence.id, note.id] = [`confidence-${this.number}`, `note-${this.number}`];
    text.setAttribute("aria-describedby", `${confidence.id} ${note.id}`);
    text.addEventListener("input", () => {
      this.#undone = null;
      this.#change({ edit: text.value });
    });
    text.addEventListener("keydown", (event) => {
      const isCommand = event.key === "Enter" && (event.ctrlKey || event.metaKey);
      if (isCommand && this.decision.isDraft) this.#change({ approved: true });
    });
    undo.addEventListener("click", () => {
      const edit = this.#undone;
      this.#undone = this.decision.isCorrected ? this.decision.edit : null;
      this.#change({ edit });
    });
    keep.addEventListener("change", () => this.#change({ rejected: !keep.checked }));
    approve.addEventListener("change", () => this.#change({ approved: approve.checked }));
    enlarge.addEventListener("click", () => this.photo.list.enlarge(this));
    this.showPicture();
    this.show();
  }

  show() {
    if (!this.parts) return;
    const { name, text, confidence, note, keep, approve, undo, enlarge } = this.parts;
    const { decision, photo } = this;
    const { isCorrected, isDraft, rejected } = decision;
    name.textContent = photo.name;
    for (const [part, verb] of [[keep, "Keep"], [approve, "Approve"], [enlarge, "Enlarge"]])
      part.ariaLabel = `${verb} ${photo.name}`;
    const wanted = decision.edit ?? decision.base;
    if (text.value !== wanted) text.value = wanted; // Setting it would move the cursor.
    text.placeholder = decision.base || photo.error ? "Write a caption" : "Not captioned yet";
    [keep.checked, approve.checked] = [!rejected, decision.approved];
    approve.parentElement.hidden = !isDraft || rejected;
    enlarge.disabled = !photo.file;
    showConfidence(confidence, isDraft ? decision.draft : null);
    if (isCorrected) confidence.textContent = "Corrected";
    else if (decision.existing) confidence.textContent = `A person's, in ${this.#place}`;
    undo.hidden = !decision.base || (!isCorrected && this.#undone === null);
    undo.textContent = isCorrected ? "Undo correction" : "Redo correction";
    note.textContent = rejected ? "" : this.#notes().filter(Boolean).join(" ");
    this.#showOthers();
    this.#element.classList.toggle("left-out", rejected);
  }

  get #place() {
    return this.current?.place ?? "the table";
  }

  #notes() {
    const { caption, cells, isCorrected, isDropped, isMade } = this.decision;
    const { error, file, hasChanged, list } = this.photo;
    const [length, most] = [[...caption].length, list.mostCharacters()];
    return [
      !file && "Its photo is not in the list.",
      hasChanged && !isMade && "The picture has changed since it was reviewed.",
      !isMade && error?.message,
      !isMade && error?.isOfFile && "Add it again once it is repaired.",
      this.decision.isDraft && !isMade && error && "This is its earlier caption.",
      this.isInConflict && `${this.#place} has other words now, which delivery will keep.`,
      !isCorrected && cells.reasons && `Audit: ${cells.reasons}.`,
      isDropped && "An empty caption is a rejection.",
      length > most && `${length} characters, of at most ${most}.`,
    ];
  }

  /** Each is a label, a text, and the changes that its buttons make. */
  #alternatives() {
    const { decision, current } = this;
    const { existing, draft, aside } = decision;
    const own = current?.text ?? existing;
    const asOwn = { Use: () => ({ existing: own, edit: null, approved: false, rejected: false }) };
    if (this.isInConflict)
      asOwn["Replace with mine"] = () => ({ existing: own, edit: this.decision.caption });
    const use = (edit) => ({ Use: () => ({ edit, rejected: false }) });
    const without = (text) => ({ aside: this.decision.aside.filter((other) => other !== text) });
    const differs = ([, text]) => text && !areSame(text, decision.caption);
    const others = [
      [`A person's, in ${this.#place}:`, own, asOwn],
      ["The model's:", existing && draft?.caption, use(draft?.caption)],
      ...this.photo.delivered.map(({ place, text }) => [`A model's, in ${place}:`, text, {}]),
    ];
    const setAside = aside.map((text) => [
      "Set aside:",
      text,
      { Use: () => ({ edit: text, ...without(text) }), Dismiss: () => without(text) },
    ]);
    return [...others.filter(differs), ...setAside];
  }

  #showOthers() {
    const alternatives = this.#alternatives();
    const shown = JSON.stringify(alternatives.map(([a, b, does]) => [a, b, Object.keys(does)]));
    if (shown === this.#others) return; // A new button would lose the focus, or half a click.
    this.#others = shown;
    const lines = alternatives.map(([label, text, actions]) => {
      const line = cloneOf("other");
      [line.children[0].textContent, line.children[1].textContent] = [label, text];
      for (const [textContent, fields] of Object.entries(actions)) {
        const button = Object.assign(document.createElement("button"), { textContent });
        button.addEventListener("click", () => {
          this.parts.text.focus({ preventScroll: true });
          this.#change(fields());
        });
        line.append(button);
      }
      return line;
    });
    this.parts.others.replaceChildren(...lines);
  }
}
