// One caption of a photo: whose words it is, what a person has decided, and its row in a table.

export const oneLine = (text) => text.replace(/\s+/g, " ").trim();
export const areSame = (one, other) => oneLine(one) === oneLine(other);

export class Decision {
  existing = ""; // A person's words that the photo had, as the reviewer saw them.
  draft = null; // The model's: {caption, stamp, keywords, confidence, calibrated}.
  edit = null;
  approved = false;
  rejected = false;
  aside = []; // A person's words that another version of this caption displaced.
  picture = ""; // The start of the SHA-256 of the file that it is about.
  cells = {}; // A loaded table's other columns.
  id = null; // In the browser's store.
  table = null; // The number of the loaded table that it came from.
  time = 0; // When a person last changed it.
  isSaved = true;
  savedAs = []; // Its captions in the tables that were saved or loaded.

  constructor(fields) {
    Object.assign(this, fields);
  }

  /** `row` is as the server reads it, from a file that was written at `time`. */
  static ofRow(row, table, time) {
    const { caption, existing, stamp, keywords, confidence, calibrated, picture, cells } = row;
    const draft = { caption: row.draft, stamp, keywords, confidence, calibrated };
    const decision = new Decision({ existing, picture, cells, table, aside: row.set_aside });
    if (row.draft || stamp || keywords.length) decision.draft = draft;
    if (!row.is_models && caption && caption !== decision.base) decision.edit = caption;
    decision.approved = row.approved && !decision.isCorrected;
    decision.rejected = row.rejected && !(row.is_models && existing); // Then only the draft is.
    decision.savedAs = [caption];
    // In the page's own table, a cleared cell is a decision too. Elsewhere it is a fresh draft.
    if (decision.isMade || row.is_from_page) decision.time = time;
    return decision;
  }

  /** A person's words come first, so that approving everything replaces none of them. */
  get base() {
    return this.existing || (this.draft?.caption ?? "");
  }

  get isCorrected() {
    return this.edit !== null && !areSame(this.edit, this.base);
  }

  get caption() {
    return this.isCorrected ? oneLine(this.edit) : this.base;
  }

  get isDropped() {
    return this.rejected || (this.isCorrected && !this.caption);
  }

  get isMade() {
    return this.isCorrected || this.approved || this.rejected;
  }

  /** Whether the caption is the model's text, approved or not. */
  get isDraft() {
    return !this.existing && !this.isCorrected && Boolean(this.caption);
  }

  /** Whether a table gets a row for it. */
  get hasRow() {
    return this.isDropped || Boolean(this.caption);
  }

  /** A decision holds on to the draft that it was made about. */
  offer({ caption, stamp, keywords, confidence, calibrated }) {
    if (this.isMade && this.draft) return;
    if (!this.isMade) this.edit = null;
    else if (this.edit !== null && areSame(this.edit, caption)) this.approved = true;
    this.draft = { caption, stamp, keywords, confidence, calibrated };
  }

  /** The person's words, if `other` would not tell of them. */
  wordsBeyond(other) {
    const known = ["", other.caption, other.existing, ...other.savedAs];
    const isNew = this.isCorrected && !known.some((text) => areSame(text, this.caption));
    return isNew ? [this.caption] : [];
  }

  /** Of two versions of one caption, the one that stands, with the other's words set aside. */
  merged(other) {
    const isUpdate = other.id !== null && other.id === this.id;
    const [winner, loser] = isUpdate || other.#beats(this) ? [other, this] : [this, other];
    // What the page saved and a spreadsheet then changed was replaced on purpose, unless a code
    // page has left question marks in it.
    const isReplaced = loser.isSaved && !loser.table && winner.table && !/\?/.test(winner.caption);
    const displaced = isUpdate || isReplaced ? [] : loser.wordsBeyond(winner);
    // Words that the reviewer has dismissed do not return with an older table.
    const earlier = isUpdate || (loser.table && winner.id) ? [] : loser.aside;
    return new Decision({
      ...winner,
      id: winner.id ?? loser.id,
      draft: winner.draft ?? (winner.isMade ? null : loser.draft),
      savedAs: [...new Set([...(displaced.length ? [] : loser.savedAs), ...winner.savedAs])],
      cells: { ...loser.cells, ...winner.cells },
      aside: [...new Set([...winner.aside, ...earlier, ...displaced])],
    });
  }

  #beats(other) {
    if (this.isSaved !== other.isSaved) return other.isSaved;
    if (this.table && other.table && this.isMade !== other.isMade) return this.isMade;
    return this.time >= other.time;
  }

  markSaved() {
    this.isSaved = true;
    if (!this.savedAs.includes(this.caption)) this.savedAs = [...this.savedAs, this.caption];
  }

  asRow(image) {
    const { draft, existing, isDropped } = this;
    // A rejection is of the `caption` cell, so that must name the words which are to go.
    const isOfBase = isDropped && Boolean(existing || !this.caption);
    const aside = isOfBase && this.isCorrected ? [...this.aside, this.caption] : this.aside;
    const isModels = this.isDraft && !this.approved;
    return {
      image,
      caption: isOfBase ? this.base : this.caption,
      approved: (this.approved || this.isCorrected) && !isDropped ? "yes" : "",
      rejected: isDropped ? "yes" : "",
      existing,
      draft: draft?.caption,
      confidence: isModels ? draft.confidence : "",
      calibrated: draft?.calibrated,
      keywords: draft?.keywords?.join(", "),
      stamp: draft?.stamp,
      picture: this.picture && `p-${this.picture}`,
      set_aside: aside.filter(Boolean).join("\n"),
      ...this.cells,
    };
  }
}
