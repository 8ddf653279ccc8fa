// Many images: captions them, lists them least confident first, and saves them as corrected.

import { caption, patiently } from "./api.js";
import { meaningOf } from "./confidence.js";
import { asCsv, download } from "./csv.js";
import { byPath, merge, perhapsRenamed, rootOf, stampOf } from "./paths.js";
import { drawable, paint, readFile } from "./photo.js";
import { Queue } from "./queue.js";
import { Row } from "./row.js";
import { recall, remember } from "./session.js";
import { Thumbnails } from "./thumbnails.js";

const $ = (id) => document.getElementById(id);
const FILE_NAME = "reviewed.csv";
const NO_IMAGES = "That holds no image file.";
const REDRAW_MILLISECONDS = 200;

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const byRank = (a, b) => a.rank - b.rank || byPath(a, b);
const keyOf = ({ path, file }) => `${path}/${stampOf(file)}`;

export function showTrouble(message) {
  $("trouble").hidden = !message;
  $("trouble").textContent = message;
  if (message) $("trouble").scrollIntoView({ block: "nearest" });
}

function notice(unopened, namesakes, fresh) {
  const leftOut = (some, why) =>
    some.length && `Left out ${counted(some.length, "file")}, such as ${some[0].path}: ${why}`;
  const renamed = perhapsRenamed(fresh);
  const sentences = [
    leftOut(unopened, "the browser cannot open it."),
    leftOut(namesakes, "a file or folder of that name is listed. Add the folder that holds both."),
    renamed &&
      `${renamed} may be the browser's name for the second of two with one name. ` +
        "If it is, clear the list, and add the folder that holds both.",
  ];
  return sentences.filter(Boolean).join(" ");
}

export class Review {
  #rows = []; // In the order shown.
  #isHeld = false; // Once someone has been in the list, it is sorted only when they ask.
  #saved = null;
  #edits = recall("edits") ?? {};
  #redraw = null;
  #thumbnails = new Thumbnails();
  #queue = new Queue(
    (row, signal) => this.#caption(row, signal),
    () => this.#showSoon(),
    (error) => this.#ended(error),
  );

  /** `settings` gives the dials and the constraints as they stand. */
  constructor(model, settings) {
    Object.assign(this, { model, settings });
    $("run").addEventListener("click", () => this.#runOrStop());
    $("save").addEventListener("click", () => this.#save());
    $("forget").addEventListener("click", () => this.#clear());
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

  add(files) {
    const isImage = ({ path }) =>
      this.model.image_extensions.includes(path.split(".").pop().toLowerCase());
    const images = files.filter((one) => one.file && isImage(one)).sort(byPath);
    const { fresh, namesakes, moved } = merge(this.#rows, images);
    for (const [row, path] of moved) row.path = path;
    const added = fresh.map((one) => this.#append(one));
    const { prefix, place } = rootOf(this.#rows);
    for (const row of this.#rows) row.setName(row.path.slice(prefix.length));
    $("place").textContent = place;
    const unopened = files.filter(({ file }) => !file);
    const others = files.length - images.length - unopened.length;
    $("passed").textContent = others ? `Passed over ${counted(others, "other file")}.` : "";
    showTrouble(images.length || unopened.length ? notice(unopened, namesakes, fresh) : NO_IMAGES);
    this.#start(added);
    // On a phone, the settings lie between the buttons and the list.
    if ($("trouble").hidden) $("actions").scrollIntoView({ block: "nearest" });
  }

  settingsChanged() {
    for (const row of this.#rows) row.setMostCharacters(this.#mostCharacters);
    this.#show();
  }

  get #mostCharacters() {
    return Number(this.settings().max_chars ?? Infinity);
  }

  /** Those that have never been tried come first, so that failures cannot hold them up. */
  get #outdated() {
    const settings = JSON.stringify(this.settings());
    const rows = this.#rows.filter((row) => row.needs(settings) && !row.error?.isOfFile);
    const turn = ({ error, found }) => (error ? 2 : found ? 1 : 0);
    return rows.sort((a, b) => turn(a) - turn(b));
  }

  get #csv() {
    const rows = this.#rows.filter(({ isSaved }) => isSaved).sort(byRank);
    const cells = rows.map(({ name, caption, confidence }) => [name, caption, confidence ?? ""]);
    return cells.length ? asCsv([["image", "caption", "confidence"], ...cells]) : null;
  }

  get #isUnsaved() {
    return ![null, this.#saved].includes(this.#csv);
  }

  #append(one) {
    const changed = (row) => this.#changed(row);
    const row = new Row(one, this.#rows.length, changed, (row) => this.#enlarge(row));
    if (keyOf(row) in this.#edits) row.restore(this.#edits[keyOf(row)]);
    row.setMostCharacters(this.#mostCharacters);
    this.#thumbnails.watch(row.parts.thumbnail, row.file);
    this.#rows.push(row);
    $("rows").append(row.element);
    return row;
  }

  /** A browser may discard or reload a tab unasked. The edits return with their files. */
  #changed(row) {
    this.#edits[keyOf(row)] = { edit: row.edit, isKept: row.isKept };
    remember("edits", this.#edits);
    this.#showSoon();
  }

  #runOrStop() {
    if (this.#queue.isRunning) return this.#queue.stop();
    showTrouble("");
    this.#isHeld = false;
    this.#start(this.#outdated);
  }

  #start(rows) {
    this.#queue.add(rows);
    if (rows.length) $("spoken").textContent = `Captioning ${counted(rows.length, "image")}.`;
    this.#show();
  }

  async #caption(row, signal) {
    const settings = this.settings();
    const asked = JSON.stringify(settings);
    if (row.found && !row.needs(asked)) return; // It was corrected or left out while it waited.
    try {
      // The bytes are let go with the answer: a folder of photos would not fit in memory.
      const picture = { key: row.key, read: () => readFile(row.file, this.model.max_upload_bytes) };
      const found = await patiently(() => caption(picture, settings, signal), signal);
      Object.assign(row, { found, key: found.key, settings: asked, error: null });
    } catch (error) {
      if (!signal.aborted) row.error = error;
    }
    row.show();
    return row.error;
  }

  #ended(error) {
    if (error) showTrouble(`Stopped, as image after image failed: ${error.message}`);
    this.#show();
    $("spoken").textContent = $("tally").textContent;
  }

  #showSoon() {
    this.#redraw ??= setTimeout(() => this.#show(), REDRAW_MILLISECONDS);
  }

  #show() {
    clearTimeout(this.#redraw);
    this.#redraw = null;
    const [rows, { isRunning, done, total }] = [this.#rows, this.#queue];
    const sorted = rows.toSorted(byRank);
    if (!this.#isHeld && !$("rows").contains(document.activeElement)) this.#arrange(sorted);
    const outdated = this.#outdated.length;
    const any = rows.find(({ found }) => found);
    $("invitation").hidden = Boolean(rows.length);
    $("listing").hidden = $("forget").disabled = !rows.length;
    $("sort").disabled = sorted.every((row, place) => row === this.#rows[place]);
    $("save").disabled = !rows.some(({ isSaved }) => isSaved);
    $("run").disabled = !isRunning && !outdated;
    $("run").textContent = isRunning ? "Stop" : `Caption ${outdated || ""}`.trim();
    $("progress").classList.toggle("idle", !isRunning);
    Object.assign($("progress"), { max: total || 1, value: done });
    $("tally").textContent = isRunning ? `Captioning: ${done} of ${total}` : this.#tally();
    $("meaning").textContent = any ? meaningOf(any.found) : "";
  }

  #tally() {
    const settings = JSON.stringify(this.settings());
    const kinds = Map.groupBy(this.#rows, (row) => {
      if (!row.isKept) return "left out";
      if (row.edit !== null) return "corrected";
      if (row.error) return "failed";
      if (!row.found) return "not captioned";
      return row.needs(settings) ? "with other settings" : "";
    });
    const parts = [...kinds].flatMap(([kind, { length }]) => (kind ? `${length} ${kind}` : []));
    return [counted(this.#rows.length, "image"), ...parts].join(", ");
  }

  /** Moves only the rows that are out of place. */
  #arrange(sorted) {
    let next = $("rows").firstElementChild;
    for (const { element } of sorted) {
      if (element === next) next = next.nextElementSibling;
      else $("rows").insertBefore(element, next);
    }
    this.#rows = sorted;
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

  async #enlarge(row) {
    const [canvas, bitmap] = [$("large").querySelector("canvas"), await drawable(row.file)];
    if (!bitmap) return;
    paint(canvas, bitmap);
    $("large").ariaLabel = canvas.ariaLabel = row.name;
    $("large").querySelector("p").textContent = row.caption;
    $("large").showModal();
  }

  #save() {
    download((this.#saved = this.#csv), FILE_NAME);
    const count = this.#rows.filter(({ isSaved }) => isSaved).length;
    $("spoken").textContent = `Saved ${counted(count, "caption")} as ${FILE_NAME}.`;
  }

  #clear() {
    if (this.#isUnsaved && !confirm("These captions are not saved. Clear the list anyway?")) return;
    this.#queue.stop();
    this.#thumbnails.clear();
    [this.#rows, this.#isHeld] = [[], false];
    remember("edits", (this.#edits = {}));
    $("rows").replaceChildren();
    showTrouble("");
    this.#show();
    $("add-folder").focus(); // The button that was pressed is disabled now.
  }
}
