// The photos under review: adding files and tables, and keeping the decisions between visits.

import { decisionsIn, existingCaptions, isText, tablesAmong } from "./folder.js";
import { forget, keep, keptRecords, listenToOtherTabs } from "./kept.js";
import { ListedPhoto } from "./listed.js";
import { byPath, finder, merge, perhapsRenamed, rootOf, stampOf } from "./paths.js";

export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function leftOut(some, why) {
  return some.length && `Left out ${counted(some.length, "file")}, such as ${some[0].path}: ${why}`;
}

export class Library {
  photos = [];
  place = ""; // In words, the folder that the photos' names start from.
  unkept = new Set(); // The rows that the browser would not store.
  #find = finder([]);
  #byPicture = new Map();
  #waiting = new Map(); // By id, the stored records that no photo has taken.

  /** `list` shows the rows. */
  constructor(model, list) {
    Object.assign(this, { model, list });
    const onRecords = (records) => {
      this.#restore(records);
      list.showSoon();
    };
    // Clearing another tab's list does not cost this tab its work.
    listenToOtherTabs(onRecords, (id) => {
      this.#waiting.delete(id);
      this.keep(this.rows.filter(({ decision }) => decision.id === id && !decision.isSaved));
    });
  }

  get rows() {
    return this.photos.flatMap(({ rows }) => rows);
  }

  /** Resolves to the photos that came, the `problems` in sentences, and the files `passed` over. */
  async add(files, settings, signal) {
    const isImage = ({ path }) =>
      this.model.image_extensions.includes(path.split(".").pop().toLowerCase());
    const opened = files.filter(({ file }) => file);
    const images = opened.filter(isImage).sort(byPath);
    const others = opened.filter((one) => !isImage(one));
    const [tables, texts] = [tablesAmong(others, images.length > 0), others.filter(isText)];
    const { came, problems } = this.#addImages(images);
    const unopened = files.filter(({ file }) => !file);
    problems.push(leftOut(unopened, "the browser cannot open it."));
    if (!images.length && !tables.length && !unopened.length)
      problems.push("That holds no image file.");
    this.#restore(keptRecords());
    this.list.showSoon();

    const mostBytes = this.model.max_upload_bytes;
    const attempt = (what, reading) =>
      reading.catch((error) => {
        signal.throwIfAborted();
        problems.push(`${what} could not be read. ${error.message}`);
      });
    const loaded = [];
    for (const table of tables) {
      const rows = await attempt(table.path, decisionsIn(table, texts, mostBytes, signal));
      signal.throwIfAborted();
      if (rows?.length) loaded.push(`Loaded ${counted(rows.length, "row")} of ${table.path}.`);
      this.#takeRows(rows ?? [], settings);
    }
    const reading = existingCaptions([...came.values()], texts, mostBytes, signal);
    const existing = await attempt("The photos' existing captions", reading);
    signal.throwIfAborted();
    for (const [photo, { path }] of existing && texts.length ? came : [])
      photo.setExisting(existing.found.get(path) ?? []);
    problems.push(...(existing?.problems.slice(0, 3) ?? []));
    this.#index();
    this.#restore(keptRecords());
    const passed = others.length - new Set([...tables, ...texts]).size;
    if (passed) loaded.push(`Passed over ${counted(passed, "other file")}.`);
    return { photos: [...came.keys()], problems: problems.filter(Boolean), loaded };
  }

  /** With the server's answer about its file. That may show which stored decisions are its own. */
  identify(photo, answer) {
    photo.identify(answer);
    this.#byPicture.set(photo.picture, photo);
    const isNear = ({ path, decision }) =>
      decision.picture === photo.picture || path.endsWith(photo.file.name);
    this.#restore([...this.#waiting.values()].filter(isNear));
    this.keep(photo.rows.filter(({ decision }) => decision.id && !decision.table));
  }

  keep(rows) {
    for (const row of rows) this.unkept.delete(row);
    for (const row of keep(rows)) this.unkept.add(row);
  }

  clear() {
    forget(this.rows.flatMap(({ decision, formerIds }) => [decision.id, ...formerIds]));
    this.photos = [];
    this.unkept.clear();
    this.#byPicture.clear();
    this.#index();
  }

  /** `came` maps each photo to the file that came for it. */
  #addImages(images) {
    const withFiles = this.photos.filter(({ file }) => file);
    const { fresh, namesakes, again: came } = merge(withFiles, images);
    for (const [photo, { file, path }] of came) {
      if (path.length > photo.path.length) photo.path = path;
      if (photo.error || stampOf(file) !== stampOf(photo.file)) photo.setFile(file);
    }
    const [findFresh, unclaimed] = [finder(fresh), new Set(fresh)];
    for (const photo of this.photos.filter(({ file }) => !file)) {
      const one = findFresh(photo.path);
      if (!unclaimed.delete(one)) continue;
      photo.path = one.path;
      photo.setFile(one.file);
      came.set(photo, one);
    }
    for (const one of unclaimed) came.set(this.#addPhoto(one), one);
    this.#index();
    const renamed = perhapsRenamed(fresh);
    const problems = [
      leftOut(namesakes, "a file or folder of that name is listed. Add the folder that holds both."),
      renamed &&
        `${renamed} may be the browser's name for the second of two with one name. ` +
          "If it is, clear the list, and add the folder that holds both.",
    ];
    return { came, problems };
  }

  #addPhoto(one) {
    this.photos.push(new ListedPhoto(one, this.list));
    return this.photos.at(-1);
  }

  /** A row whose photo is not there is listed without it, so that saving loses nothing. */
  #takeRows(rows, settings) {
    const byName = Map.groupBy(rows, ({ path }) => path);
    // 1.jpg is not a/1.jpg where the table names both, so the longer names choose first.
    const taken = new Set();
    const paths = [...byName.keys()].sort((a, b) => b.length - a.length);
    const photos = new Map();
    for (const path of paths) {
      const found = this.#find(path);
      photos.set(path, taken.has(found) ? undefined : found);
      taken.add(found);
    }
    for (const { path, decision } of rows) {
      if (!photos.get(path)) photos.set(path, this.#addPhoto({ file: null, path }));
      const row = photos.get(path).take(decision);
      if (row.decision.draft?.caption) row.settings ??= settings; // It stays until a dial moves.
    }
    this.#index();
  }

  #index() {
    this.#find = finder(this.photos);
    const { prefix, place } = rootOf(this.photos.filter(({ file }) => file));
    this.place = place;
    for (const photo of this.photos) {
      photo.name = photo.path.startsWith(prefix) ? photo.path.slice(prefix.length) : photo.path;
      for (const row of photo.rows) row.show();
    }
  }

  #restore(records) {
    for (const record of records) {
      const { id, time } = record.decision;
      const photo = this.#ownerOf(record);
      this.#waiting.delete(id);
      if (!photo) this.#waiting.set(id, record);
      else if (photo.isNews(id, time)) photo.take(record.decision);
    }
  }

  /** The same file is known at once, and a copied or renamed one when the server has seen it. */
  #ownerOf({ path, file, decision }) {
    const named = this.#find(path);
    if (named?.picture && named.picture === decision.picture) return named;
    const isUntold = named && !(named.picture && decision.picture);
    if (isUntold) return !named.file || !file || stampOf(named.file) === file ? named : undefined;
    const same = this.#byPicture.get(decision.picture);
    if (same?.picture === decision.picture) return same;
    if (named?.isNews(`${decision.id} aside`, decision.time)) named.takeWords(decision);
  }
}
