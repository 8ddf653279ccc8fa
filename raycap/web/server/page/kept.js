// Keeps a review in the browser's store. Each caption has its own entry, so that two tabs do not
// write over each other, and a write is synchronous, so that closing the tab cannot cut it off.

import { Decision } from "./decision.js";
import { stampOf } from "./paths.js";

const PREFIX = "raycap.review.";

function parsed(text) {
  try {
    const { path, file, decision } = JSON.parse(text);
    return path && decision.id ? [{ path, file, decision: new Decision(decision) }] : [];
  } catch {
    return [];
  }
}

/** Each as {path, file, decision}, the oldest first. `file` is the file's stamp. */
export function keptRecords() {
  try {
    return Object.entries(localStorage)
      .flatMap(([key, text]) => (key.startsWith(PREFIX) ? parsed(text) : []))
      .sort((a, b) => a.decision.time - b.decision.time);
  } catch {
    return [];
  }
}

export function forget(ids) {
  try {
    for (const id of ids) localStorage.removeItem(PREFIX + id);
  } catch {}
}

function write({ photo, decision, formerIds }) {
  decision.id ??= crypto.getRandomValues(new Uint32Array(2)).join("-");
  const record = { path: photo.path, file: photo.file && stampOf(photo.file), decision };
  try {
    localStorage.setItem(PREFIX + decision.id, JSON.stringify(record));
  } catch {
    return false;
  }
  forget(formerIds.splice(0));
  return true;
}

/** Returns the rows that could not be kept. In a full store, what is in a saved table gives way. */
export function keep(rows) {
  const failed = rows.filter((row) => !write(row) && !row.decision.isSaved);
  if (!failed.length) return [];
  forget(keptRecords().flatMap(({ decision }) => (decision.isSaved ? decision.id : [])));
  return failed.filter((row) => !write(row));
}

/** Tells of what another tab writes, and of the ids that it removes. */
export function listenToOtherTabs(onRecords, onRemoval) {
  addEventListener("storage", ({ key, newValue }) => {
    if (!key?.startsWith(PREFIX)) return;
    if (newValue) onRecords(parsed(newValue));
    else onRemoval(key.slice(PREFIX.length));
  });
  // A page that the Back button restores has heard nothing meanwhile.
  addEventListener("pageshow", () => onRecords(keptRecords()));
}
