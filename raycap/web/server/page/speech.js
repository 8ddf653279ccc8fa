// Reading aloud, with the browser's own voices.

export class Speaker {
  #utterance = null;

  constructor(button, text, onProblem) {
    this.button = button;
    button.hidden = !window.speechSynthesis;
    window.speechSynthesis?.getVoices(); // Some browsers only begin to list them when asked.
    button.addEventListener("click", () =>
      this.#utterance ? this.stop() : this.#say(text(), onProblem),
    );
  }

  stop() {
    if (this.#utterance) speechSynthesis.cancel();
    this.#utterance = null;
    this.button.textContent = "Read aloud";
  }

  #say(text, onProblem) {
    const utterance = (this.#utterance = new SpeechSynthesisUtterance(text));
    utterance.lang = "en";
    // Other voices send the text to the browser's maker.
    const local = speechSynthesis
      .getVoices()
      .filter((voice) => voice.localService && voice.lang.startsWith("en"));
    utterance.voice = local.find((voice) => voice.default) ?? local[0] ?? null;
    utterance.onend = utterance.onerror = (event) => {
      if (this.#utterance !== utterance) return;
      this.stop();
      if (event.error) onProblem("This browser has no voice to read with.");
    };
    this.button.textContent = "Stop reading";
    speechSynthesis.speak(utterance);
  }
}
