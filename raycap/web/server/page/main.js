// Keeps the caption in step with the picture and the settings, or hands many to the list.

import { caption, describeModel, measureDials } from "./api.js";
import { shade } from "./attention.js";
import { meaningOf, showConfidence } from "./confidence.js";
import { Constraints } from "./constraints.js";
import { Dials } from "./dials.js";
import { listenForFiles } from "./files.js";
import { isTable } from "./folder.js";
import { drawable, readFile, showPhoto } from "./photo.js";
import { Review, showTrouble } from "./review.js";
import { recall, remember } from "./session.js";
import { Sketch } from "./sketch.js";
import { Speaker } from "./speech.js";
import { listenForToken } from "./token.js";
import { Words } from "./words.js";

const $ = (id) => document.getElementById(id);
const INVITATIONS = {
  photo: "Add a photo, and its caption appears here.",
  sketch: "Draw something, and its caption appears here.",
};
const QUIET_MILLISECONDS = 500;
const LONG_CAPTION_CHARACTERS = 140;

const pictures = { photo: null, sketch: null };
let mode = recall("mode") ?? "photo";
let model, dials, constraints, review, shown, announcing;
const unlisted = []; // Many files wait here until the model is known.
let requests = new AbortController(); // Those for the picture that is in view.
let busy = false;
let stale = false;

const words = new Words($("caption"), $("strip"), showAttention);
const speaker = new Speaker($("speak"), () => shown.caption, showProblem);
const currentSettings = () => ({ ...dials.settings, ...constraints.settings });

function showAttention(place) {
  if (mode === "many") return;
  const canvas = document.querySelector(`.frame[data-mode="${mode}"] .attention`);
  const visible = place !== null && !$(mode).hidden;
  if (visible) shade(canvas, shown.attention.maps[place], shown.attention.box, 192);
  canvas.classList.toggle("shown", visible);
}

function showProblem(message, canRetry = false) {
  if (mode === "many") return message && showTrouble(message);
  $("problem").hidden = !message;
  $("retry").hidden = !canRetry;
  $("cause").textContent = message;
  // In a small window, the caption's place is out of sight from the constraints.
  if (message && $("constraints").matches(":focus-within"))
    $("problem").scrollIntoView({ block: "nearest" });
}

function showCaption(found) {
  if (found?.caption !== shown?.caption) speaker.stop();
  const long = model?.level === "paragraph" || found?.caption.length > LONG_CAPTION_CHARACTERS;
  $("answer").classList.toggle("long", long);
  words.show((shown = found));
  words.showStrip(found, $(mode));
  showConfidence($("confidence"), found);
  $("confidence").title = found ? meaningOf(found) : "";
  $("keywords").textContent = found?.keywords.length
    ? `Keywords: ${found.keywords.join(", ")}`
    : "";
  $("speak").disabled = $("answer").hidden = $("notes").hidden = !found;
  $("waiting").hidden = Boolean(found);
  $("waiting").textContent = pictures[mode] ? "Looking…" : INVITATIONS[mode];
  // A screen reader gets the caption once a slider has come to rest.
  clearTimeout(announcing);
  const spoken = found ? `${found.caption} (${$("confidence").textContent})` : "";
  announcing = setTimeout(() => ($("announcement").textContent = spoken), QUIET_MILLISECONDS);
}

/** A longer caption pushes the sliders down, so the page scrolls to keep them under the hand. */
function holdingDials(change) {
  const [card, before] = [$("answer").parentElement, $("dials").getBoundingClientRect().top];
  const inUse = $("dials").matches(":hover, :focus-within");
  card.style.minHeight = inUse ? `${card.offsetHeight}px` : "";
  change();
  const pushed = $("dials").getBoundingClientRect().top - before;
  if (inUse) scrollBy(0, Math.min(pushed, Math.max(card.getBoundingClientRect().top, 0)));
}

async function loadModel(signal) {
  model = await describeModel(signal);
  dials = new Dials($("dials"), $("reset"), model, refresh);
  constraints = new Constraints($("constraints"), model.constraints, refresh);
  review = new Review(model, currentSettings);
  const twoLevel = model.decoder === "skeleton";
  const writes = model.level === "paragraph" ? "paragraphs" : "captions";
  $("about").textContent = twoLevel
    ? `Writes ${writes} that name things and their details`
    : `Writes ${writes} word by word`;
  $("result").classList.toggle("two-level", twoLevel);
  $("legend").hidden = !twoLevel;
  $("hint").hidden = !model.attention;
}

async function drawPhoto(picture, signal) {
  const bitmap = await drawable(picture.blob, signal);
  if (signal.aborted) return;
  showPhoto($("photo"), bitmap);
  words.showStrip(shown, $(mode)); // The caption may have come first.
  $("drop").hidden = picture.drawn = Boolean(bitmap);
}

/** For a model whose dials were not measured on its validation images. */
async function fitDials(picture, signal) {
  picture.dials ??= await measureDials(picture, signal).catch(() => null);
  if (signal.aborted || !picture.dials) return;
  if (dials.setRanges(picture.dials)) refresh();
}

function updateList() {
  dials.remark({}, null, new Map()); // What they did to one picture says nothing of these.
  for (const files of unlisted.splice(0)) review.add(files);
  review.settingsChanged();
}

async function update() {
  const [picture, { signal }] = [pictures[mode], requests];
  try {
    if (!model) await loadModel(signal);
    if (mode === "many") return updateList();
    if (!picture) {
      showProblem("");
      return showCaption(null);
    }
    picture.blob ??= await readFile(picture.file, model.max_upload_bytes);
    // Once each time that the picture comes into view.
    const isNew = picture.signal !== signal;
    if (isNew && picture.file && !picture.drawn) drawPhoto(picture, signal);
    const settings = currentSettings();
    const found = await caption(picture, { ...settings, attention: true }, signal);
    if (signal.aborted) return;
    picture.signal = signal;
    showProblem("");
    if (isNew) showCaption(found);
    else holdingDials(() => showCaption(found));
    dials.remark(settings, found.caption, (picture.captions ??= new Map()));
    if (isNew && !model.dials_measured) fitDials(picture, signal);
  } catch (error) {
    if (signal.aborted) return;
    showCaption(null);
    $("waiting").hidden = true;
    $("drop").hidden = !$("photo").hidden;
    showProblem(error.message, error.passing);
  }
}

/** One request at a time. Changes made meanwhile are sent together when it returns. */
async function refresh() {
  stale = true;
  if (busy) return;
  $("answer").setAttribute("aria-busy", (busy = true));
  while (stale) {
    stale = false;
    await update();
  }
  $("answer").setAttribute("aria-busy", (busy = false));
}

/** Whatever is still on its way is for an earlier picture, and may never come. */
function changePicture() {
  requests.abort();
  requests = new AbortController();
  $("answer").parentElement.style.minHeight = "";
  refresh();
}

function setMode(chosen) {
  showAttention(null);
  remember("mode", (mode = chosen));
  document.querySelector(`[name="mode"][value="${mode}"]`).checked = true;
  for (const part of document.querySelectorAll("[data-mode]"))
    part.hidden = !part.dataset.mode.split(" ").includes(mode);
  document.querySelector("main").classList.toggle("many", mode === "many");
  $("stage").classList.toggle("drawing", mode === "sketch");
  showProblem("");
  showCaption(null);
  changePicture();
}

function choosePhoto(file) {
  pictures.photo = { file };
  $("file-name").textContent = $("file-name").title = file.name;
  showPhoto($("photo"), null);
  $("drop").hidden = true;
  setMode("photo");
}

function takeFiles(files, areMany) {
  if (!areMany && mode !== "many" && !isTable(files[0])) return choosePhoto(files[0].file);
  unlisted.push(files);
  setMode("many");
}

const pickers = {
  choose: "file",
  drop: "file",
  "add-files": "file",
  "add-folder": "folder",
  "add-table": "table",
  invitation: "folder",
};
listenForFiles(
  Object.entries(pickers).map((ids) => ids.map($)),
  takeFiles,
  showProblem,
);

const tools = Object.fromEntries(
  ["pen", "colours", "fill", "undo", "clear"].map((id) => [id, $(id)]),
);
new Sketch({ canvas: $("sketch"), ...tools }, (blob) => {
  pictures.sketch = blob && { blob };
  if (mode === "sketch") changePicture();
});
$("sketch").addEventListener("pointerdown", () => showAttention(null));

for (const input of document.getElementsByName("mode"))
  input.addEventListener("change", () => setMode(input.value));
$("retry").addEventListener("click", refresh);
listenForToken(() => {
  showTrouble("");
  refresh();
});
setMode(mode);
