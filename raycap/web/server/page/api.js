// The server's routes. Addresses are relative, so that the page works under any route prefix.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  /** Whether the same request may succeed later. */
  get passing() {
    return !this.status || this.status === 408 || this.status >= 500;
  }
}

async function ask(address, options) {
  const response = await fetch(address, options).catch(() => {
    throw new Refusal("The server cannot be reached.");
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  // Ray Serve's own refusals are plain text.
  const { status } = response;
  const otherwise = status === 503 ? "The server is busy." : `The server answered ${status}.`;
  throw new Refusal(body?.detail ?? otherwise, status);
}

export const describeModel = () => ask("model");

/** `picture` is {blob, key}. Its key saves sending and encoding it a second time. */
export async function caption(picture, settings) {
  const query = new URLSearchParams({ ...settings, attention: true });
  if (picture.key) {
    try {
      return await ask(`caption/${picture.key}?${query}`);
    } catch (error) {
      // Otherwise another replica has it, or the cache has let it go.
      if (error.status !== 404) throw error;
    }
  }
  const body = new FormData();
  body.append("image", picture.blob, "image");
  const found = await ask(`caption?${query}`, { method: "POST", body });
  picture.key = found.key;
  return found;
}
