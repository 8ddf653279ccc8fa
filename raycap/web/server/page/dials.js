// A slider for each of the model's dials.

export class Dials {
  /** The settings that the user has moved. The others stay exactly as tuned. */
  moved = {};

  constructor(holder, resetButton, model, onChange) {
    const changed = () => {
      resetButton.disabled = !Object.keys(this.moved).length;
      onChange();
    };
    const resets = Object.entries(model.dials).map(([setting, kind]) =>
      this.#add(holder, setting, kind, model.settings[setting], changed),
    );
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
    label.textContent = kind.label;
    label.htmlFor = input.id = setting;
    [low.textContent, high.textContent] = [kind.low, kind.high];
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
