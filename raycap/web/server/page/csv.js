// Saving a table as a CSV file that both a spreadsheet and raycap read.

const BYTE_ORDER_MARK = "\uFEFF"; // Without it, Excel does not take the file for UTF-8.
// A spreadsheet would run such a cell.
const FORMULA = /^'*[=+\-@\t\r\n]/; // As in delimited.py, which drops the added apostrophe.
const NUMBER = /^-0[.,]\d+$/; // An audit's score, by which a spreadsheet should sort.

function cell(value) {
  const plain = String(value ?? "");
  const text = FORMULA.test(plain) && !NUMBER.test(plain) ? `'${plain}` : plain;
  // Some spreadsheets also split at semicolons and tabs.
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** Each row maps the names of columns to its cells. */
export function asCsv(rows) {
  const columns = [...new Set(rows.flatMap(Object.keys))];
  const lines = [columns, ...rows.map((row) => columns.map((name) => row[name]))];
  return BYTE_ORDER_MARK + lines.map((cells) => `${cells.map(cell).join(",")}\r\n`).join("");
}

export function download(text, name) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv;charset=utf-8" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
