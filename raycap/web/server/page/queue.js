// Works through many images, a few at a time.

// Enough for the server to batch, and all the connections that a browser opens to one server.
const AT_ONCE = 6;
// So many like failures in a row are the fault of the server or the settings, not of the images.
const MOST_ALIKE = 8;

export class Queue {
  #waiting = [];
  #running = null; // The AbortController of the run in progress.
  #workers = 0;
  #failures = { message: null, count: 0 };
  done = 0;
  total = 0;

  /** `work(item, signal)` resolves to its error, if any. `onEnd` gets the one that ended a run. */
  constructor(work, onProgress, onEnd) {
    Object.assign(this, { work, onProgress, onEnd });
  }

  get isRunning() {
    return Boolean(this.#running);
  }

  add(items) {
    if (!items.length) return;
    if (!this.#running) {
      this.#running = new AbortController();
      this.#failures.count = this.#workers = this.done = this.total = 0;
    }
    this.#waiting = this.#waiting.concat(items);
    this.total += items.length;
    while (this.#workers < AT_ONCE && this.#waiting.length) this.#worker(this.#running.signal);
  }

  stop(error) {
    if (!this.#running) return;
    this.#running.abort();
    [this.#running, this.#waiting] = [null, []];
    this.onEnd(error);
  }

  async #worker(signal) {
    this.#workers += 1;
    while (this.#waiting.length) {
      const error = await this.work(this.#waiting.shift(), signal);
      if (signal.aborted) return;
      this.done += 1;
      this.onProgress();
      if (!error?.isOfFile && this.#repeats(error?.message)) return this.stop(error);
    }
    if (--this.#workers === 0) this.stop();
  }

  #repeats(message) {
    const count = message === this.#failures.message ? this.#failures.count + 1 : 1;
    this.#failures = { message, count };
    return message && count >= MOST_ALIKE;
  }
}
