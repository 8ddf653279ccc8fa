// The server's routes. Addresses are relative, so that the page works under any route prefix.

import { askForToken, authorization } from "./token.js";

/** The server starts its message with the API's name for a field. The page has its own labels. */
function labelled(message, field) {
  if (!field) return message;
  const sentence = message.slice(`${field}: `.length);
  const control = document.getElementsByName(field)[0] ?? document.getElementById(field);
  const label = control?.labels?.[0].textContent;
  return label ? `${label}: ${sentence}` : sentence.replace(/^./, (first) => first.toUpperCase());
}

export class Refusal extends Error {
  constructor(message, status, field, retryAfter) {
    super(labelled(message, field));
    Object.assign(this, { status, retryAfter });
    /** Whether the file is at fault, whatever the settings. */
    this.isOfFile = status === 400 || status === 413 || field === "image";
  }

  /** Whether the same request may succeed later. */
  get passing() {
    return !this.status || this.status === 408 || this.status >= 500;
  }
}

const PATIENCE_MINUTES = 3;
const LONGEST_PAUSE_SECONDS = 8;

async function ask(address, options = {}) {
  const patience = AbortSignal.timeout(PATIENCE_MINUTES * 60_000);
  const signal = AbortSignal.any([patience, options.signal].filter(Boolean));
  const headers = authorization();
  const response = await fetch(address, { ...options, headers, signal }).catch(() => {
    const late = `The server has not answered in ${PATIENCE_MINUTES} minutes.`;
    throw new Refusal(patience.aborted ? late : "The server cannot be reached.");
  });
  const isImage = response.headers.get("Content-Type")?.startsWith("image/");
  const body = await (isImage ? response.blob() : response.json()).catch(() => null);
  if (response.ok && body) return body;
  const { status } = response;
  if (status === 401) throw new Refusal(askForToken(), status);
  // Ray Serve's own refusals are plain text.
  const otherwise = status === 503 ? "The server is busy." : `The server answered ${status}.`;
  const retryAfter = Number(response.headers.get("Retry-After"));
  throw new Refusal(body?.detail ?? otherwise, status, body?.field, retryAfter);
}

/** Repeats `request` while the server is busy, after longer and longer pauses. */
export async function patiently(request, signal) {
  for (let pause = 1; ; pause = Math.min(2 * pause, LONGEST_PAUSE_SECONDS)) {
    try {
      return await request();
    } catch (error) {
      if (error.status !== 503) throw error;
      // The spread keeps those that were refused together from returning together.
      const seconds = Math.max(pause, error.retryAfter || 0) * (1 + Math.random() / 2);
      await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
      signal?.throwIfAborted();
    }
  }
}

function post(address, blob, signal) {
  const body = new FormData();
  body.append("image", blob, "image");
  return ask(address, { method: "POST", body, signal });
}

export const describeModel = (signal) => ask("model", { signal });
export const measureDials = (picture, signal) => ask(`dials/${picture.key}`, { signal });
export const preview = (blob, signal) => post("preview", blob, signal);
export const identify = (blob, signal) => post("review/photo", blob, signal);
export const readFolder = (what, folder, signal) =>
  ask(`review/${what}`, { method: "POST", body: JSON.stringify(folder), signal });

/** `picture` has a `blob`, or can `read` one. Its `key` saves sending and encoding it again. */
export async function caption(picture, settings, signal) {
  const query = new URLSearchParams(settings);
  if (picture.key) {
    try {
      return await ask(`caption/${picture.key}?${query}`, { signal });
    } catch (error) {
      // Otherwise another replica has it, or the cache has let it go.
      if (error.status !== 404) throw error;
    }
  }
  const found = await post(`caption?${query}`, picture.blob ?? (await picture.read()), signal);
  picture.key = found.key;
  return found;
}
