// The token of a server that is open to a network. It comes in the printed link, or is typed.

import { recall, remember } from "./session.js";

const card = document.getElementById("token");
const input = card.querySelector("input");
let token = recall("token") ?? "";

function take(text) {
  const given = new URLSearchParams(text.split("#")[1]).get("token") ?? text.trim();
  remember("token", (token = given.replace(/[^ -~]/g, "?"))); // A header can hold no other.
  card.hidden = true;
}

export const authorization = () => (token ? { Authorization: `Bearer ${token}` } : {});

export function askForToken() {
  card.hidden = false;
  return token ? "The server does not accept this token." : "Enter the server's token above.";
}

export function listenForToken(onChange) {
  function readLink() {
    if (!location.hash.startsWith("#token=")) return;
    take(location.hash);
    history.replaceState(null, "", location.pathname); // Keeps it out of bookmarks.
  }
  readLink();
  addEventListener("hashchange", () => {
    readLink();
    onChange();
  });
  input.addEventListener("change", () => {
    take(input.value);
    input.value = "";
    onChange();
  });
}
