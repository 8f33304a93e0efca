// Takes a CSV that is pasted, chosen or dropped, and has the service read it into columns.

import { byId, html, showOrHide } from "./dom.js";
import { flatNumbers } from "./numbers.js";
import { Problem, call, latestOnly } from "./service.js";

// The columns travel with every request, so a larger file would make typing slow.
const MAX_MEGABYTES = 2;
const SKIPPED_COLUMN = { text: "holds text", row_names: "names the rows", blank: "is empty" };

const text = byId("csv");
const prompt = text.placeholder;
let file = null;
let changed = () => {};

let columns = new Map();
let isRefused = false;

/** The CSV's columns by the names that a formula can use; null while one is being read. */
export function readColumns() {
  // Going on would put typed numbers in the place of its columns.
  if (columns && isRefused) throw new Problem("The data could not be read. Mend it, or clear it.");
  return columns;
}

const read = latestOnly(
  async (signal) => {
    const source = file ?? new Blob([text.value]);
    if (source.size > MAX_MEGABYTES << 20) {
      const remedy = "Upload a larger file to a context, with PUT /v1/contexts/default/columns.";
      throw new Problem(`The page takes ${MAX_MEGABYTES} MiB at most. ${remedy}`);
    }
    // Its bytes go unchanged, since it is the service that tells their encoding.
    const table = file || text.value.trim() ? await readTable(source.slice(0, source.size, "text/csv")) : null;
    signal.throwIfAborted();
    settle(table, null);
  },
  (message) => settle(null, message),
);

/** In a context of its own, which expires by itself if the tab is closed before it is deleted. */
async function readTable(blob) {
  const options = new URLSearchParams(byId("csv-options").value.trim());
  if (options.has("dtype")) throw new Problem("The page computes in float64, so it takes no dtype.");
  const context = `v1/contexts/${(await call("POST", "v1/contexts", { ttl_s: 60 })).id}`;
  try {
    const { tensors, csv } = await call("PUT", `${context}/columns?${options}`, blob);
    const { results } = await call("POST", `${context}/batch`, { commands: tensors.map(({ id }) => ({ do: "read", id })) });
    return { report: csv, columns: new Map(results.map(({ id, value }) => [id, flatNumbers(value)])) };
  } finally {
    await call("DELETE", context, undefined, { keepalive: true }).catch(() => {});
  }
}

function settle(table, problem) {
  columns = table?.columns ?? new Map();
  isRefused = Boolean(problem);
  showOrHide(byId("csv-problem"), problem);
  // The service names the option that would settle the matter.
  if (/\?\w+=/.test(problem)) byId("csv-details").open = true;
  byId("csv-report").replaceChildren(...(table ? describe(table) : []));
  changed();
}

function describe({ report, columns }) {
  const chips = [...columns.keys()].map((name, i) => {
    const heading = report.header?.[i] ?? name;
    return html("li", {}, html("code", {}, name), heading !== name && ` ${heading}`);
  });
  const rows = columns.values().next().value.length;
  const unlisted = report.skipped_count - report.skipped.length;
  const notes = [
    `${rows.toLocaleString("en")} ${rows === 1 ? "row" : "rows"}; separator: ${report.separator}; decimal mark: ${report.decimal}.`,
    ...report.skipped.filter(({ reason }) => reason === "text").map(({ line, text }) => `Skipped line ${line}, “${text}”.`),
    ...(unlisted > 0 ? [`Skipped ${unlisted} more lines.`] : []),
    ...report.skipped_columns.map(({ column, name, reason }) => `Skipped column ${column}, “${name}”, which ${SKIPPED_COLUMN[reason]}.`),
  ];
  return [html("ul", { class: "chips", "aria-label": "Columns" }, chips), html("p", { class: "note" }, notes.join(" "))];
}

export function readAgain() {
  columns = null;
  changed();
  read();
}

function useFile(chosen) {
  file = chosen;
  text.placeholder = file ? `Using the file ${file.name}` : prompt;
  if (file) text.value = "";
  readAgain();
}

export function setCsv(content) {
  text.value = content;
  byId("csv-options").value = "";
  useFile(null);
}

export function startData(onChange) {
  changed = onChange;
  const picker = byId("csv-file");
  text.addEventListener("input", () => useFile(null));
  byId("csv-options").addEventListener("input", readAgain);
  byId("clear-csv").addEventListener("click", () => setCsv(""));
  byId("pick-csv").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    if (picker.files.length) useFile(picker.files[0]);
    picker.value = ""; // so that the same file can be chosen again
  });
  for (const kind of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(kind, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      byId("data-card").classList.toggle("dropping", kind === "dragover");
      if (kind === "drop" && event.dataTransfer.files.length) useFile(event.dataTransfer.files[0]);
    });
  }
}
