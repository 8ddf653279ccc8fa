// The tables and sidecars that come with photos. The server reads them, with raycap's own readers.

import { patiently, readFolder } from "./api.js";
import { Decision } from "./decision.js";
import { nameOf } from "./paths.js";

const TABLE = /\.(csv|tsv|jsonl)$/i;
const OTHER_TABLE = /\.(xlsx?|ods|numbers|parquet)$/i; // The server says how to convert it.
const TEXT = /\.(txt|captions?|json|jsonl|ndjson|token|xmp|csv|tsv)$/i;
const RECORD = /(^|\/)\.raycap\//; // Of who wrote which caption.
const FROM_ROOT = /^(\/|\w+:\/)/;
const MOST_IMAGES = 2000; // In one request.
let tablesRead = 0;

const stemOf = ({ path }) => nameOf(path).split(".")[0];
const bytesOf = (files) => files.reduce((sum, { file }) => sum + file.size, 0);

export const isTable = ({ path }) => TABLE.test(path) || OTHER_TABLE.test(path);
export const isText = ({ path }) => TEXT.test(path) || RECORD.test(path);

/** The files that may be review tables, the oldest first. Without photos, any chosen file may. */
export function tablesAmong(files, hasImages) {
  const found = files.filter(({ path }) => /\//.test(path) && TABLE.test(path) && !RECORD.test(path));
  const chosen = files.filter((one) => !/\//.test(one.path) && (!hasImages || isTable(one)));
  return [...found, ...chosen].sort((a, b) => a.file.lastModified - b.file.lastModified);
}

async function send(what, files, about, signal) {
  const contents = files.map(async ({ file, path }) => [path, await inBase64(file)]);
  const folder = { ...about, files: Object.fromEntries(await Promise.all(contents)) };
  return patiently(() => readFolder(what, folder, signal), signal);
}

/** Each row as {path, decision}. A table in a folder that is no review gives none. */
export async function decisionsIn({ file, path }, texts, mostBytes, signal) {
  if (file.size > mostBytes) throw new Error(`It is larger than ${mostBytes / 1e6} MB.`);
  const folder = path.slice(0, -file.name.length);
  // The table's record tells which rows have been deleted.
  const records = texts.filter((one) => one.path.startsWith(`${folder}.raycap/rows-of-${file.name}`));
  const about = { table: path, is_chosen: !folder };
  const rows = await send("table", [{ file, path }, ...records], about, signal);
  const table = ++tablesRead;
  return rows.map((row) => ({
    path: FROM_ROOT.test(row.image) ? row.image : folder + row.image,
    decision: Decision.ofRow(row, table, file.lastModified),
  }));
}

/** Maps the path of each image to the captions that `texts` hold for it, and lists `problems`. */
export async function existingCaptions(images, texts, mostBytes, signal) {
  const stems = new Set(images.map(stemOf));
  const sidecars = Map.groupBy(texts, (one) => (stems.has(stemOf(one)) ? stemOf(one) : null));
  const [found, problems, shared] = [new Map(), [], []];
  // Files that belong to no one image go with every request.
  for (const one of (sidecars.get(null) ?? []).sort((a, b) => a.file.size - b.file.size)) {
    if (bytesOf(shared) + one.file.size <= mostBytes / 2) shared.push(one);
    else problems.push(`${one.path} is too large to look for captions in.`);
  }

  async function read(some) {
    const own = [...new Set(some.map(stemOf))].flatMap((stem) => sidecars.get(stem) ?? []);
    const files = [...shared, ...own];
    if (some.length > MOST_IMAGES || (some.length > 1 && bytesOf(files) > mostBytes)) {
      await read(some.slice(0, some.length >> 1));
      return read(some.slice(some.length >> 1));
    }
    const answer = await send("existing", files, { images: some.map(({ path }) => path) }, signal);
    for (const [path, captions] of Object.entries(answer)) found.set(path, captions);
  }

  if (images.length && texts.length) await read(images);
  return { found, problems };
}

function inBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
