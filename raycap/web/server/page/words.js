// The caption as phrases to point at: each is a skeleton word with the attributes before it.

import { thumbnail } from "./attention.js";

const FULL_STOP = ".";
const STEPS = {
  ArrowRight: 1,
  ArrowDown: 1,
  ArrowLeft: -1,
  ArrowUp: -1,
  Home: -Infinity,
  End: Infinity,
};

function span(className, ...content) {
  const element = document.createElement("span");
  element.className = className;
  element.append(...content); // Strings become text, never markup.
  return element;
}

function placeOf(node) {
  const place = node?.closest?.("[data-place]")?.dataset.place;
  return place === undefined ? null : Number(place);
}

/** Finds a caption's normalised words in its text, which has capitals and punctuation. */
class Reader {
  constructor(text) {
    // Only what keeps its length, so that places are the same in both.
    const fold = (char) => (char.toLowerCase().length === char.length ? char.toLowerCase() : "i");
    this.text = text;
    this.folded = [...text].map(fold).join("").replace(/[‘’ʼ´]/g, "'").replaceAll("ς", "σ");
    this.done = 0;
  }

  /** What lies before the word, and the word as it is written. Nothing if it was respelled. */
  next(word) {
    const rest = this.folded.slice(this.done);
    const stop = word === FULL_STOP && rest.match(/[.!?。！？]/u)?.[0];
    const wanted = stop || word.replaceAll("ς", "σ");
    const start = rest.indexOf(wanted);
    if (start < 0 || /[\p{L}\p{N}]/u.test(rest.slice(0, start))) return ["", ""];
    return [this.#take(start), this.#take(wanted.length)];
  }

  rest() {
    return this.text.slice(this.done);
  }

  #take(length) {
    return this.text.slice(this.done, (this.done += length));
  }
}

export class Words {
  /** `onPoint` gets the place of the skeleton word that is pointed at, or null. */
  constructor(text, strip, onPoint) {
    Object.assign(this, { text, strip, onPoint });
    const both = text.parentElement;
    both.addEventListener(
      "pointerover",
      ({ target }) => placeOf(target) !== null && this.#light(placeOf(target)),
    );
    // A finger leaves as soon as it has tapped.
    both.addEventListener(
      "pointerleave",
      ({ pointerType }) => pointerType !== "touch" && this.#light(placeOf(document.activeElement)),
    );
    text.addEventListener("focusin", ({ target }) => this.#light(placeOf(target)));
    text.addEventListener("focusout", () => this.#light(null));
    text.addEventListener("keydown", (event) => this.#move(event));
  }

  show(found) {
    this.#light(null);
    this.text.replaceChildren();
    if (!found) return;
    const reader = new Reader(found.caption);
    found.skeleton.forEach((word, place) => {
      const [gap, ...pieces] = [...found.attributes[place], word].flatMap((x) => reader.next(x));
      const head = span("head", pieces.pop());
      const phrase = span("phrase", span("attributes", pieces.join("")), head);
      this.text.append(gap, phrase);
      if (!found.attention) return;
      phrase.dataset.place = place;
      phrase.tabIndex = place ? -1 : 0; // One stop for the Tab key, however long the caption.
      phrase.setAttribute("role", "button");
      if (word === FULL_STOP) phrase.title = "The whole sentence";
    });
    this.text.append(reader.rest());
  }

  /** Every word's attention at a glance, or in a paragraph, every sentence's. */
  showStrip(found, picture) {
    this.strip.replaceChildren();
    if (!found?.attention || picture.hidden) return;
    const bySentence = found.skeleton.includes(FULL_STOP);
    found.skeleton.forEach((word, place) => {
      if (bySentence && word !== FULL_STOP) return;
      const label = bySentence ? `sentence ${this.strip.children.length + 1}` : word;
      const glance = span(
        "glance",
        thumbnail(picture, found.attention.maps[place], found.attention.box),
        label,
      );
      glance.dataset.place = place;
      this.strip.append(glance);
    });
  }

  #light(place) {
    for (const part of [...this.text.children, ...this.strip.children]) {
      part.classList.toggle("lit", place !== null && placeOf(part) === place);
    }
    this.onPoint(place);
  }

  #move(event) {
    const [place, phrases] = [placeOf(event.target), this.text.children];
    if (event.key === "Escape") this.#light(null);
    if (place === null || !(event.key in STEPS) || event.altKey) return;
    event.preventDefault();
    const next = phrases[Math.max(0, Math.min(place + STEPS[event.key], phrases.length - 1))];
    for (const phrase of phrases) phrase.tabIndex = phrase === next ? 0 : -1;
    next.focus();
  }
}
