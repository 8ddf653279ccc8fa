// Saving a table as a CSV file that both a spreadsheet and raycap read.

const BYTE_ORDER_MARK = "\uFEFF"; // Without it, Excel does not take the file for UTF-8.
// A spreadsheet would run such a cell.
const FORMULA = /^'*[=+\-@\t\r\n]/; // As in own_tables.py, which drops the added apostrophe.

function cell(value) {
  const text = FORMULA.test(value) ? `'${value}` : String(value);
  // Some spreadsheets also split at semicolons and tabs.
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export const asCsv = (rows) =>
  BYTE_ORDER_MARK + rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("");

export function download(text, name) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv;charset=utf-8" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
