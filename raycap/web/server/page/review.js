// Many images: captions them, lists them least confident first, and saves them as reviewed.

import { caption, identify, patiently } from "./api.js";
import { meaningOf } from "./confidence.js";
import { asCsv, download } from "./csv.js";
import { keptRecords } from "./kept.js";
import { Library, counted } from "./library.js";
import { drawable, paint, readFile } from "./photo.js";
import { Queue } from "./queue.js";
import { Thumbnails } from "./thumbnails.js";

const $ = (id) => document.getElementById(id);
const FILE_NAME = "reviewed.csv";
const REDRAW_MILLISECONDS = 200;
const ROWS_AT_ONCE = 1000;

function sortedByRank(rows) {
  const ranked = rows.map((row) => [row.rank, row]);
  return ranked.sort(([a, one], [b, other]) => a - b || one.number - other.number).map(([, row]) => row);
}

export function showTrouble(message) {
  $("trouble").hidden = !message;
  $("trouble").textContent = message;
  if (message) $("trouble").scrollIntoView({ block: "nearest" });
}

export class Review {
  thumbnails = new Thumbnails();
  #library;
  #rows = []; // In the order shown.
  #rowsShown = ROWS_AT_ONCE;
  #isHeld = false; // Once someone has been in the list, it is sorted only when they ask.
  #hasNewDrafts = false; // Since the last save.
  #justApproved = []; // By the button for all, which undoes that until the next change.
  #redraw = null;
  #adding = Promise.resolve();
  #readings = 0;
  #requests = new AbortController();
  #queue = new Queue(
    (photo, signal) => this.#caption(photo, signal),
    () => this.showSoon(),
    (error) => this.#ended(error),
  );

  /** `settings` gives the dials and the constraints as they stand. */
  constructor(model, settings) {
    Object.assign(this, { model, settings });
    this.#library = new Library(model, this);
    $("run").addEventListener("click", () => this.#runOrStop());
    $("approve").addEventListener("click", () => this.#approveAll());
    $("save").addEventListener("click", () => this.#save());
    $("forget").addEventListener("click", () => this.#clear());
    $("more").addEventListener("click", () => {
      this.#rowsShown += ROWS_AT_ONCE;
      this.#show();
    });
    $("sort").addEventListener("click", () => {
      this.#isHeld = false;
      this.#show();
      $("review").scrollIntoView();
    });
    $("rows").addEventListener("focusin", () => (this.#isHeld = true));
    $("rows").addEventListener("keydown", (event) => this.#moveOn(event));
    $("large").addEventListener("click", () => $("large").close());
    addEventListener("beforeunload", (event) => this.#isUnsaved && event.preventDefault());
  }

  /** One drop is read after another, as a table may belong to the folder before it. */
  add(files) {
    const { signal } = this.#requests;
    this.#readings += 1;
    this.#adding = this.#adding
      .then(() => signal.aborted || this.#add(files, signal))
      .catch((error) => signal.aborted || reportError(error))
      .then(() => {
        this.#readings -= 1;
        this.#show();
      });
  }

  async #add(files, signal) {
    const { photos, problems, loaded } = await this.#library.add(files, this.#asked, signal);
    $("passed").textContent = loaded.join(" ");
    showTrouble(problems.join(" "));
    const came = new Set(photos.filter(({ key }) => !key));
    this.#start(this.#outdated.filter((photo) => came.has(photo) || photo.hasChanged));
    // On a phone, the settings lie between the buttons and the list.
    if ($("trouble").hidden) $("actions").scrollIntoView({ block: "nearest" });
  }

  settingsChanged() {
    for (const row of this.#rows) row.show();
    this.#show();
  }

  mostCharacters() {
    return Number(this.settings().max_chars ?? Infinity);
  }

  /** A photo has got a new row. */
  added(row) {
    this.#rows.push(row);
  }

  /** A person has changed these rows. */
  changed(rows) {
    for (const row of rows) {
      Object.assign(row.decision, { time: Date.now(), isSaved: false, table: null });
      row.show();
    }
    this.#library.keep(rows);
    this.#justApproved = [];
    $("saved").textContent = $("saved").className = "";
    this.showSoon();
  }

  async enlarge({ photo, decision }) {
    const [canvas, bitmap] = [$("large").querySelector("canvas"), await drawable(photo.file)];
    if (!bitmap) return;
    paint(canvas, bitmap);
    $("large").ariaLabel = canvas.ariaLabel = photo.name;
    $("large").querySelector("p").textContent = decision.caption;
    $("large").showModal();
  }

  get #asked() {
    return JSON.stringify(this.settings());
  }

  /** In the list's order, but those never tried come first, so that failures cannot hold them up. */
  get #outdated() {
    const asked = this.#asked;
    const photos = [...new Set(this.#rows.map(({ photo }) => photo))].filter(
      (photo) => photo.file && !photo.error?.isOfFile && (!photo.key || photo.needs(asked)),
    );
    const turn = ({ error, key }) => (error ? 2 : key ? 1 : 0);
    return photos.sort((a, b) => turn(a) - turn(b));
  }

  get #approvable() {
    return this.#rows.filter(({ decision }) => decision.isDraft && !decision.isMade);
  }

  get #isUnsaved() {
    return this.#hasNewDrafts || this.#rows.some(({ decision }) => !decision.isSaved);
  }

  #runOrStop() {
    if (this.#queue.isRunning) return this.#queue.stop();
    showTrouble("");
    this.#isHeld = false;
    this.#start(this.#outdated);
  }

  #start(photos) {
    this.#queue.add(photos);
    if (photos.length) $("spoken").textContent = `Captioning ${counted(photos.length, "image")}.`;
    this.#show();
  }

  /** A photo that needs no caption is still sent once, to learn whether it is the same picture. */
  async #caption(photo, signal) {
    const [settings, asked, { file }] = [this.settings(), this.#asked, photo];
    // The bytes are let go with the answer: a folder of photos would not fit in memory.
    const read = () => readFile(file, this.model.max_upload_bytes);
    try {
      if (!photo.key && !photo.needs(asked)) {
        const answer = await patiently(async () => identify(await read(), signal), signal);
        if (file === photo.file) this.#library.identify(photo, answer);
      }
      if (photo.needs(asked)) {
        const query = { ...settings, embedded: !photo.key };
        const picture = { key: photo.key, read };
        const found = await patiently(() => caption(picture, query, signal), signal);
        if (file !== photo.file) return; // Another has taken its place meanwhile.
        if (!photo.key) this.#library.identify(photo, found);
        for (const row of photo.rows) row.offer(found, asked);
        this.#hasNewDrafts = true;
      }
      photo.error = null;
    } catch (error) {
      if (!signal.aborted && file === photo.file) photo.error = error;
    }
    for (const row of photo.rows) row.show();
    return photo.error;
  }

  #ended(error) {
    if (error) showTrouble(`Stopped, as image after image failed: ${error.message}`);
    this.#show();
    $("spoken").textContent = $("tally").textContent;
  }

  #approveAll() {
    const approved = !this.#justApproved.length;
    const rows = approved ? this.#approvable : this.#justApproved;
    for (const { decision } of rows) decision.approved = approved;
    this.changed(rows);
    if (approved) this.#justApproved = rows;
    this.#show();
    $("spoken").textContent = $("tally").textContent;
  }

  showSoon() {
    this.#redraw ??= setTimeout(() => this.#show(), REDRAW_MILLISECONDS);
  }

  #show() {
    clearTimeout(this.#redraw);
    this.#redraw = null;
    const { isRunning, done, total } = this.#queue;
    const sorted = sortedByRank(this.#rows);
    if (!this.#isHeld && !$("rows").contains(document.activeElement)) this.#rows = sorted;
    this.#arrange();
    const [rows, outdated] = [this.#rows, this.#outdated.length];
    const any = rows.find(({ decision }) => typeof decision.draft?.confidence === "number");
    $("invitation").hidden = Boolean(rows.length);
    if (!rows.length) this.#invite();
    $("listing").hidden = $("forget").disabled = !rows.length;
    $("sort").disabled = sorted.every((row, place) => row === rows[place]);
    $("save").disabled = !rows.some(({ decision }) => decision.hasRow);
    $("run").disabled = !isRunning && !outdated;
    $("run").textContent = isRunning ? "Stop" : `Caption ${outdated || ""}`.trim();
    $("approve").disabled = !this.#justApproved.length && !this.#approvable.length;
    $("approve").textContent = this.#justApproved.length ? "Undo approval" : "Approve all";
    $("progress").classList.toggle("idle", !isRunning);
    Object.assign($("progress"), { max: total || 1, value: done });
    const activity = isRunning ? `Captioning: ${done} of ${total}` : "Reading…";
    $("tally").textContent = isRunning || this.#readings ? activity : this.#tally();
    $("meaning").textContent = any ? meaningOf(any.decision.draft) : "";
    $("place").textContent = this.#library.place;
    $("unkept").hidden = !this.#library.unkept.size;
  }

  /** A page cannot open files by itself, so it asks for those whose review it holds. */
  #invite() {
    const records = keptRecords().filter(({ decision }) => decision.isMade);
    const held = `${counted(records.length, "caption")}, such as that of ${records.at(-1)?.path}`;
    $("resume").textContent = records.length
      ? `This browser holds your review of ${held}. Add those photos again to go on.`
      : "";
  }

  #tally() {
    const [asked, { photos }] = [this.#asked, this.#library];
    const kinds = Map.groupBy(this.#rows, (row) => {
      const { decision, photo } = row;
      if (row.isDoubtful) return "to settle";
      if (decision.isDropped) return "rejected";
      if (decision.isCorrected) return "corrected";
      if (decision.approved) return "approved";
      if (photo.error) return "failed";
      if (decision.existing) return "by a person";
      if (!decision.caption) return "not captioned";
      return photo.file && row.needs(asked) ? "with other settings" : "";
    });
    const named = [...kinds.keys()].filter(Boolean).sort();
    const parts = named.map((kind) => `${kinds.get(kind).length.toLocaleString("en")} ${kind}`);
    const absent = photos.filter(({ file }) => !file).length;
    const images = counted(photos.length, "image") + (absent ? ` (${absent} not added)` : "");
    return [images, ...parts].join(", ");
  }

  /** Moves only the rows that are out of place. */
  #arrange() {
    const shown = this.#rows.slice(0, this.#rowsShown);
    const wanted = new Set(shown.map(({ element }) => element));
    for (const element of [...$("rows").children]) if (!wanted.has(element)) element.remove();
    let next = $("rows").firstElementChild;
    for (const element of wanted) {
      if (element === next) next = next.nextElementSibling;
      else $("rows").insertBefore(element, next);
    }
    const hidden = this.#rows.length - shown.length;
    $("more").hidden = !hidden;
    $("more").textContent = `Show more (${counted(hidden, "caption")} left)`;
  }

  /** A caption is one line, so Enter goes on to the next, and with Shift back. */
  #moveOn(event) {
    if (event.key !== "Enter" || event.isComposing || !event.target.matches("textarea")) return;
    event.preventDefault();
    const row = event.target.closest("li");
    const next = event.shiftKey ? row.previousElementSibling : row.nextElementSibling;
    next?.querySelector("textarea").focus({ preventScroll: true });
    next?.scrollIntoView({ block: "nearest" });
  }

  #save() {
    const rows = sortedByRank(this.#rows.filter(({ decision }) => decision.hasRow));
    download(asCsv(rows.map(({ decision, photo }) => decision.asRow(photo.name))), FILE_NAME);
    for (const { decision } of this.#rows) decision.markSaved();
    this.#library.keep(this.#rows.filter(({ decision }) => decision.id));
    this.#hasNewDrafts = false;
    const missing = this.#rows.filter(({ decision }) => !decision.hasRow);
    const stale = this.#approvable.filter((row) => row.photo.needs(this.#asked));
    const sentences = [
      `Saved ${counted(rows.length, "caption")} as ${FILE_NAME}.`,
      missing.length &&
        `It is partial: it lacks ${counted(missing.length, "image")} with no caption yet, ` +
          `such as ${missing[0].photo.name}.`,
      stale.length && `It has ${counted(stale.length, "caption")} from other settings.`,
    ].filter(Boolean);
    $("saved").textContent = sentences.join(" ");
    $("saved").className = sentences.length > 1 ? "partial" : "";
    this.#show();
  }

  #clear() {
    const question = "These captions are not saved. Clear the list, and forget its review?";
    if (this.#isUnsaved && !confirm(question)) return;
    this.#requests.abort();
    this.#requests = new AbortController();
    this.#queue.stop();
    this.thumbnails.clear();
    this.#library.clear();
    [this.#rows, this.#justApproved, this.#rowsShown] = [[], [], ROWS_AT_ONCE];
    this.#isHeld = this.#hasNewDrafts = false;
    $("saved").textContent = $("saved").className = "";
    showTrouble("");
    this.#show();
    $("add-folder").focus(); // The button that was pressed is disabled now.
  }
}
