// The settings that outlast a reload and a closed tab. A browser may refuse to store them.

/** A tab has its own value. If it `lasts`, a new tab starts with the latest one. */
export function remember(name, value, lasts = true) {
  try {
    sessionStorage.setItem(`raycap.${name}`, JSON.stringify(value));
    if (lasts) localStorage.setItem(`raycap.${name}`, JSON.stringify(value));
  } catch {}
}

export function recall(name) {
  try {
    const key = `raycap.${name}`;
    return JSON.parse(sessionStorage.getItem(key) ?? localStorage.getItem(key));
  } catch {
    return null;
  }
}
