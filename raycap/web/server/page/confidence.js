// A caption's confidence, as a bar and in words.

const MEANINGS = {
  calibrated: "Confidence is the chance that a caption is better than the model's median one.",
  raw: "This model's confidence is uncalibrated: it ranks captions, but is no probability.",
};

export const meaningOf = ({ calibrated }) => MEANINGS[calibrated ? "calibrated" : "raw"];

/** Only a chance is given in per cent. */
export function showConfidence(holder, found) {
  holder.replaceChildren();
  const { confidence, calibrated } = found ?? {};
  if (typeof confidence !== "number") return;
  const bar = Object.assign(document.createElement("span"), { ariaHidden: "true" });
  bar.className = calibrated ? "meter" : "meter raw";
  bar.style.setProperty("--share", confidence);
  const amount = calibrated
    ? `${Math.round(100 * confidence)}%`
    : `${confidence.toFixed(2)}, uncalibrated`;
  holder.append(bar, `Confidence ${amount}`);
}
