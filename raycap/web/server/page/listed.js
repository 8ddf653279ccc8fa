// A photo of the list, with a row for each of its captions. It joins what the folder holds now with
// what was decided in this tab, in another, on an earlier visit or in a table.

import { Decision, areSame } from "./decision.js";
import { Row } from "./row.js";

const PICTURE_DIGITS = 12;

export class ListedPhoto {
  name = "";
  key = null; // The file's SHA-256, once the server has seen it.
  error = null;
  hasChanged = false; // Whether decisions about another picture of its name were set aside.
  rows = [];
  #inFolder = []; // Its existing captions, each as {text, place, is_models}.
  #embedded = [];
  #timesTaken = new Map(); // By the id of a stored decision.

  /** `file` is null for a table's row whose photo has not been added. */
  constructor({ file, path }, list) {
    Object.assign(this, { file, path, list });
    this.#addRow(new Decision());
  }

  get picture() {
    return this.key?.slice(0, PICTURE_DIGITS) ?? "";
  }

  /** The captions that a model has delivered for it. */
  get delivered() {
    return [...this.#inFolder, ...this.#embedded].filter((one) => one.is_models);
  }

  /** Whether captioning it with `settings`, as JSON, could change what is shown. */
  needs(settings) {
    return Boolean(this.file) && this.rows.some((row) => row.needs(settings));
  }

  setFile(file) {
    Object.assign(this, { file, key: null, error: null });
    for (const row of this.rows) row.showPicture();
  }

  setExisting(captions) {
    this.#inFolder = captions;
    this.#reconcile();
  }

  /** With the server's answer about the file. */
  identify({ key, embedded }) {
    this.key = key;
    this.#embedded = (embedded ?? []).map((one) => ({ ...one, place: "the photo" }));
    for (const row of this.rows) {
      if (this.#isOfOther(row.decision)) row.replace(this.#setAside(row.decision));
      row.decision.picture = this.picture;
    }
    this.#reconcile();
  }

  /** Whether this version of a stored decision comes for the first time. */
  isNews(id, time) {
    const isOwn = this.rows.some(({ decision }) => decision.id === id && decision.time >= time);
    const isNew = !isOwn && this.#timesTaken.get(id) !== time;
    this.#timesTaken.set(id, time);
    return isNew;
  }

  /** Takes a decision from a table or the store, and returns its row. */
  take(given) {
    const decision = this.#isOfOther(given) ? this.#setAside(given) : given;
    decision.picture ||= this.picture;
    const row = this.#rowFor(decision) ?? this.#addRow(new Decision());
    row.merge(decision);
    this.#reconcile();
    return row;
  }

  /** Takes only the words of a decision about another picture. */
  takeWords(decision) {
    this.rows[0].merge(this.#setAside(decision));
  }

  #isOfOther({ picture }) {
    return Boolean(picture && this.picture) && picture !== this.picture;
  }

  #setAside(decision) {
    this.hasChanged ||= decision.isMade;
    const aside = [...decision.aside, ...decision.wordsBeyond(new Decision())];
    return new Decision({ aside, cells: decision.cells, existing: decision.existing, time: -1 });
  }

  /** The row of which `given` is another version. Two rows of one table are two captions. */
  #rowFor(given) {
    const rows = this.rows.filter((row) => !given.table || row.table !== given.table);
    const tests = [
      ({ id }) => id && id === given.id,
      ({ existing, caption }) => existing === given.existing && caption === given.caption,
      ({ existing }) => areSame(existing, given.existing),
      ({ existing }) => existing && areSame(existing, given.caption), // It has been delivered.
      ({ caption }) => caption && areSame(caption, given.existing),
      ({ isMade, table }) => !isMade && (!table || this.rows.length === 1),
      () => !given.isMade && !given.existing,
    ];
    return tests.map((test) => rows.find(({ decision }) => test(decision))).find(Boolean);
  }

  /** Gives each of a person's existing captions a row. A decision is never moved to other words. */
  #reconcile() {
    const all = [...this.#inFolder, ...this.#embedded].filter((one) => !one.is_models);
    const left = all.filter((one, at) => all.findIndex((x) => areSame(x.text, one.text)) === at);
    const claim = (text) => {
      const at = left.findIndex((one) => areSame(one.text, text));
      return at < 0 ? null : left.splice(at, 1)[0];
    };
    for (const row of this.rows) row.current = claim(row.decision.existing);
    for (const row of this.rows.filter(({ current }) => !current)) {
      // The reviewer's own words may have been delivered, these or earlier ones.
      const { caption, savedAs } = row.decision;
      for (const text of [caption, ...savedAs]) row.current ??= claim(text);
      if (row.current) row.startFromCurrent();
    }
    const free = this.rows.filter(({ current }) => !current);
    for (const current of left) {
      const row = free.shift() ?? this.#addRow(new Decision({ picture: this.picture }));
      row.current = current;
      if (!row.decision.isMade) row.startFromCurrent();
    }
    for (const row of this.rows) row.show();
  }

  #addRow(decision) {
    const row = new Row(this, decision);
    this.rows.push(row);
    this.list.added(row);
    return row;
  }
}
