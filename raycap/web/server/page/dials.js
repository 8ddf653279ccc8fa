// A slider for each of the model's dials.

import { recall, remember } from "./session.js";

class Slider {
  /** Where the user has put it. A narrower range holds it back, and a wider one lets it return. */
  wanted = null;
  #unchanged = false;

  constructor(holder, setting, kind, start, isTuned, onChange) {
    const dial = document.getElementById("dial").content.cloneNode(true);
    const [label, output, input, low, remark, high] = dial.firstElementChild.children;
    Object.assign(this, { setting, kind, start, isTuned, output, input, remark });
    label.textContent = kind.label;
    label.htmlFor = input.id = setting;
    input.setAttribute("aria-describedby", (remark.id = `${setting}-remark`));
    [low.textContent, high.textContent] = [kind.low, kind.high];
    input.addEventListener("input", () => {
      this.put(input.valueAsNumber);
      onChange();
    });
    this.setRange(kind);
    holder.append(dial);
  }

  get value() {
    return Math.max(this.min, Math.min(this.wanted ?? this.start, this.max));
  }

  put(wanted) {
    this.wanted = wanted;
    this.#show();
  }

  setRange({ min, max, step }) {
    [this.min, this.max] = [Math.min(min, this.start), Math.max(max, this.start)];
    Object.assign(this.input, { min: this.min, max: this.max, step });
    this.input.disabled = this.min === this.max;
    this.#show();
  }

  setUnchanged(unchanged) {
    this.#unchanged = unchanged;
    this.#show();
  }

  #show() {
    const { value, start } = this;
    const origin = value !== start ? "" : this.isTuned ? " (tuned)" : " (default)";
    this.input.value = value;
    this.output.textContent = `${this.kind.symbol} ${value.toFixed(2).replace("-", "−")}${origin}`;
    this.input.setAttribute("aria-valuetext", this.output.textContent);
    this.remark.textContent = this.#remark();
  }

  #remark() {
    if (this.min === this.max) return "no effect";
    if (this.value !== this.start) return this.#unchanged ? "no change here" : "";
    return this.start === this.max ? "at its fullest" : "";
  }
}

export class Dials {
  #sliders;

  constructor(holder, resetButton, model, onChange) {
    const name = `dials.${JSON.stringify(model.settings)}`; // Another model has other positions.
    const changed = () => {
      const positions = this.#sliders.map(({ wanted }) => wanted);
      remember(name, positions);
      resetButton.disabled = positions.every((wanted) => wanted === null);
      onChange();
    };
    this.#sliders = Object.entries(model.dials).map(([setting, kind]) => {
      const [start, isTuned] = [model.settings[setting], model.tuned.includes(setting)];
      return new Slider(holder, setting, kind, start, isTuned, changed);
    });
    recall(name)?.forEach((wanted, place) => this.#sliders[place]?.put(wanted));
    resetButton.disabled = this.#sliders.every(({ wanted }) => wanted === null);
    resetButton.addEventListener("click", () => {
      for (const slider of this.#sliders) slider.put(null);
      holder.querySelector("input:enabled")?.focus(); // The button is about to be disabled.
      changed();
    });
  }

  /** Those that the user has moved. The others stay exactly as the model has them. */
  get settings() {
    const moved = this.#sliders.filter(({ value, start }) => value !== start);
    return Object.fromEntries(moved.map(({ setting, value }) => [setting, value]));
  }

  /** Returns whether that has moved a slider. */
  setRanges(dials) {
    const before = JSON.stringify(this.settings);
    for (const slider of this.#sliders) slider.setRange(dials[slider.setting]);
    return JSON.stringify(this.settings) !== before;
  }

  /** Marks each slider without which the caption was the same. `seen` has a picture's captions. */
  remark(settings, caption, seen) {
    seen.set(JSON.stringify(settings), caption);
    for (const slider of this.#sliders) {
      const { [slider.setting]: own, ...others } = settings;
      slider.setUnchanged(own !== undefined && seen.get(JSON.stringify(others)) === caption);
    }
  }
}
