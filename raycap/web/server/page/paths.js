// Keeping one path for each listed file, and saying which folder the paths start from.

const collator = new Intl.Collator(undefined, { numeric: true });
const topOf = (path) => path.match(/^[^/]*\/?/)[0]; // "photos/" of "photos/a/1.jpg".
const endsIn = (long, short) => `/${long}`.endsWith(`/${short}`);
const areRelated = (one, other) => endsIn(one, other) || endsIn(other, one);
const depthOf = (path) => path.split("/").length;

export const nameOf = (path) => path.slice(path.lastIndexOf("/") + 1);
export const byPath = (a, b) => collator.compare(a.path, b.path);

/** All that a browser tells of a file without reading it. */
export const stampOf = (file) => `${file.name}/${file.size}/${file.lastModified}`;

/** Returns a function that finds the photo which a path from a table or an earlier visit means. */
export function finder(photos) {
  const byName = Map.groupBy(photos, ({ path }) => nameOf(path).normalize());
  const byWhole = new Map(photos.map((photo) => [photo.path.normalize(), photo]));
  return (given) => {
    const path = given.normalize();
    if (byWhole.has(path)) return byWhole.get(path);
    // One of the two may start from a folder further up.
    const distance = (photo) => Math.abs(depthOf(photo.path) - depthOf(path));
    const [nearest, next] = (byName.get(nameOf(path)) ?? [])
      .filter((photo) => areRelated(photo.path.normalize(), path))
      .sort((a, b) => distance(a) - distance(b));
    return next && distance(next) === distance(nearest) ? undefined : nearest;
  };
}

/**
 * Sorts `incoming` files into the `fresh` ones, and the `namesakes`, which a saved path could not
 * tell from what is listed. `again` maps a listed photo to the file that comes for it again: from
 * any folder above it, repaired, or changed.
 */
export function merge(photos, incoming) {
  const byStamp = Map.groupBy(photos, ({ file }) => stampOf(file));
  const taken = new Set(photos.map(({ path }) => path));
  const [unlisted, again] = [[], new Map()];
  for (const one of incoming) {
    const twins = (byStamp.get(stampOf(one.file)) ?? []).filter((photo) => !again.has(photo));
    const twin =
      twins.find(({ path }) => endsIn(path, one.path)) ??
      twins.find(({ path }) => endsIn(one.path, path) && !taken.has(one.path));
    if (twin) again.set(twin, one);
    else unlisted.push(one);
  }
  // A folder with a listed name and none of the listed files is another folder.
  const seenAgain = new Set([...again.values()].map(({ path }) => topOf(path)));
  const absent = photos.filter((photo) => !again.has(photo));
  const tops = new Set(absent.map(({ path }) => topOf(path)));
  const findFailed = finder(absent.filter(({ error }) => error?.isOfFile));
  const atPath = new Map(absent.map((photo) => [photo.path, photo]));
  const [fresh, namesakes] = [[], []];
  for (const one of unlisted) {
    const top = topOf(one.path);
    const listed = seenAgain.has(top) ? atPath.get(one.path) : undefined;
    const earlier = listed ?? findFailed(one.path);
    if (earlier && !again.has(earlier)) again.set(earlier, one);
    else if (taken.has(one.path) || (tops.has(top) && !seenAgain.has(top))) namesakes.push(one);
    else fresh.push(one);
    taken.add(one.path);
  }
  return { fresh, namesakes, again };
}

/** Of two "1.jpg" that are dropped together, Chromium calls one "1 (1).jpg", and does not say so. */
export function perhapsRenamed(incoming) {
  const tops = new Set(incoming.map(({ path }) => topOf(path)));
  const original = (top) => top.replace(/ \(1\)(?=\.[^.]*$|\/$)/, "");
  return [...tops].find((top) => original(top) !== top && tops.has(original(top)));
}

/** The `prefix` that saved paths leave off, and in words, the folder that they then start from. */
export function rootOf(photos) {
  const [first = "", second] = new Set(photos.map(({ path }) => topOf(path)));
  if (!first) return { prefix: "", place: "the folder of the photos" };
  const quoted = (top) => `“${top.replace(/\/$/, "")}”`;
  if (first.endsWith("/") && !second)
    return { prefix: first, place: `the folder ${quoted(first)}` };
  const held = [first, second].filter(Boolean).map(quoted).join(" and ");
  return { prefix: "", place: `the folder that holds ${held}` };
}
