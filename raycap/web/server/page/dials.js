// A slider for each of the model's dials.

const GAMMA = { min: -4, max: 4, step: 0.1, symbol: "γ" };
const DIALS = {
  stop_threshold: {
    name: "Sentences",
    ends: ["fewer", "more"],
    min: 0,
    max: 1,
    step: 0.01,
    symbol: "stop at",
  },
  skeleton_gamma: { name: "Objects", ends: ["fewer things", "more things"], ...GAMMA },
  attribute_gamma: { name: "Detail", ends: ["plain", "richly described"], ...GAMMA },
};
// A flat model has one γ for all its words.
const LENGTH = { name: "Length", ends: ["shorter", "longer"], ...GAMMA };

export class Dials {
  /** The settings that the user has moved. The others stay exactly as tuned. */
  moved = {};

  constructor(holder, resetButton, model, onChange) {
    const kinds = model.decoder === "flat" ? { ...DIALS, skeleton_gamma: LENGTH } : DIALS;
    const changed = () => {
      resetButton.disabled = !Object.keys(this.moved).length;
      onChange();
    };
    const resets = Object.entries(kinds)
      .filter(([setting]) => setting in model.settings)
      .map(([setting, kind]) => this.#add(holder, setting, kind, model.settings[setting], changed));
    resetButton.addEventListener("click", () => {
      this.moved = {};
      for (const reset of resets) reset();
      holder.querySelector("input").focus(); // The button is about to be disabled.
      changed();
    });
  }

  #add(holder, setting, kind, tuned, changed) {
    const dial = document.getElementById("dial").content.cloneNode(true);
    const [label, output, input, low, high] = dial.firstElementChild.children;
    label.textContent = kind.name;
    label.htmlFor = input.id = setting;
    [low.textContent, high.textContent] = kind.ends;
    Object.assign(input, {
      min: Math.min(kind.min, tuned),
      max: Math.max(kind.max, tuned),
      step: kind.step,
    });
    const show = (value) => {
      input.value = value;
      output.textContent = `${kind.symbol} ${value.toFixed(2).replace("-", "−")}${value === tuned ? " (tuned)" : ""}`;
      input.setAttribute("aria-valuetext", output.textContent);
    };
    input.addEventListener("input", () => {
      show((this.moved[setting] = input.valueAsNumber));
      changed();
    });
    show(tuned);
    holder.append(dial);
    return () => show(tuned);
  }
}
