// Keeping one path for each listed file, and saying which folder the paths start from.

const collator = new Intl.Collator(undefined, { numeric: true });
const topOf = (path) => path.match(/^[^/]*\/?/)[0]; // "photos/" of "photos/a/1.jpg".
const endsIn = (long, short) => `/${long}`.endsWith(`/${short}`);

export const byPath = (a, b) => collator.compare(a.path, b.path);

/** All that a browser tells of a file without reading it. */
export const stampOf = (file) => `${file.name}/${file.size}/${file.lastModified}`;

/**
 * Sorts `incoming` files into the `fresh` ones, and the `namesakes`, which a saved path could not
 * tell from what is listed. A listed file that comes again from a folder further up is `moved`.
 */
export function merge(rows, incoming) {
  const byStamp = Map.groupBy(rows, ({ file }) => stampOf(file));
  const taken = new Map(rows.map((row) => [row.path, row]));
  const [unlisted, moved, seenAgain] = [[], new Map(), new Set()];
  for (const one of incoming) {
    const twins = byStamp.get(stampOf(one.file)) ?? [];
    const further = twins.find((row) => endsIn(one.path, row.path) && !moved.has(row));
    if (twins.some((row) => endsIn(row.path, one.path))) seenAgain.add(topOf(one.path));
    else if (further && !taken.has(one.path)) moved.set(further, one.path);
    else unlisted.push(one);
  }
  const staying = rows.filter((row) => !moved.has(row)).map(({ path }) => path);
  const [paths, tops] = [new Set(staying), new Set(staying.map(topOf))];
  const [fresh, namesakes] = [[], []];
  for (const one of unlisted) {
    // A folder with a listed name and none of the listed files is another folder.
    const isOther = tops.has(topOf(one.path)) && !seenAgain.has(topOf(one.path));
    (isOther || paths.has(one.path) ? namesakes : fresh).push(one);
    paths.add(one.path);
  }
  return { fresh, namesakes, moved };
}

/** Of two "1.jpg" that are dropped together, Chromium calls one "1 (1).jpg", and does not say so. */
export function perhapsRenamed(incoming) {
  const tops = new Set(incoming.map(({ path }) => topOf(path)));
  const original = (top) => top.replace(/ \(1\)(?=\.[^.]*$|\/$)/, "");
  return [...tops].find((top) => original(top) !== top && tops.has(original(top)));
}

/** The `prefix` that saved paths leave off, and in words, the folder that they then start from. */
export function rootOf(rows) {
  const [first = "", second] = new Set(rows.map(({ path }) => topOf(path)));
  const quoted = (top) => `“${top.replace(/\/$/, "")}”`;
  if (first.endsWith("/") && !second)
    return { prefix: first, place: `the folder ${quoted(first)}` };
  const held = [first, second].filter(Boolean).map(quoted).join(" and ");
  return { prefix: "", place: `the folder that holds ${held}` };
}
