// Getting files: by choosing, dropping or pasting them, singly or by the folder.
// Each comes as {file, path}. A browser tells no more of a path than the chosen folder's name.

// What raycap's own reader passes over in a folder. It does read its record of authors.
const HIDDEN = /\/(\.(?!raycap\/)|__MACOSX\/|~\$)/;

export const isTextField = (node) =>
  node.matches?.("textarea, input:is([type='text'], [type='password'])");

const listed = (files) =>
  [...files].map((file) => ({ file, path: file.webkitRelativePath || file.name }));

const called = (entry, method) => new Promise((...settle) => entry[method](...settle));

/** A file that cannot be opened is null. */
async function walk(entry, path) {
  if (HIDDEN.test(entry.isDirectory ? `${path}/` : path)) return [];
  try {
    if (entry.isFile) return [{ file: await called(entry, "file"), path }];
    const [reader, children] = [entry.createReader(), []];
    // Chromium lists a hundred at a time.
    for (let some; (some = await called(reader, "readEntries")).length;) children.push(...some);
    return (await Promise.all(children.map((one) => walk(one, `${path}/${one.name}`)))).flat();
  } catch {
    return [{ file: null, path }];
  }
}

function whyNoFile(transfer) {
  const text = transfer.getData("text/plain").trim();
  return transfer.types.includes("text/uri-list") || /^\w+:\/\/\S+$/.test(text)
    ? "That is a link, which this page does not fetch. Save or copy the image itself."
    : "That holds no image file.";
}

/** `pickers` pairs each button with its file input. `onFiles` is also told if they are many. */
export function listenForFiles(pickers, onFiles, onProblem) {
  for (const [button, input] of pickers) button.addEventListener("click", () => input.click());
  for (const input of new Map(pickers).values())
    input.onchange = () => {
      const found = listed(input.files).filter(({ path }) => !HIDDEN.test(path));
      if (input.files.length) onFiles(found, input.webkitdirectory || found.length > 1);
      input.value = ""; // So that the same file can be chosen again.
    };

  const isTyping = (event, transfer) =>
    isTextField(event.target) && !transfer.types.includes("Files");
  async function take(event, transfer) {
    if (isTyping(event, transfer)) return;
    event.preventDefault();
    const items = [...transfer.items].filter(({ kind }) => kind === "file");
    if (!items.length) return onProblem(whyNoFile(transfer));
    // The items are gone once the event has returned, so nothing is awaited before this.
    const entries = items.map((item) => item.webkitGetAsEntry());
    const walks = entries.map((entry, place) =>
      entry?.isDirectory ? walk(entry, entry.name) : listed([items[place].getAsFile()]),
    );
    onFiles((await Promise.all(walks)).flat(), items.length > 1 || entries[0]?.isDirectory);
  }

  const dragging = (on) => document.body.classList.toggle("dragging", on);
  document.addEventListener("paste", (event) => take(event, event.clipboardData));
  document.addEventListener("dragover", (event) => {
    if (isTyping(event, event.dataTransfer)) return dragging(false);
    event.preventDefault();
    dragging(true);
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || dragging(false));
  document.addEventListener("drop", (event) => {
    dragging(false);
    take(event, event.dataTransfer);
  });
}
