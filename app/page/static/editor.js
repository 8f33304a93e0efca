// Keeps a formula's indentation. Tab indents only at the start of a line after the first, and never just after Escape,
// so the keyboard can always leave the field.

const INDENT = "    ";
const OPENS_BLOCK = /^[^#]*:\s*(#.*)?$/;
const ENDS_BLOCK = /^\s+return\b/;

const indentOf = (line) => line.match(/^[ \t]*/)[0];
const outdented = (line) => line.replace(/^( {1,4}|\t)/, "");

export function startEditor(field) {
  let mayLeave = false;
  field.addEventListener("keydown", (event) => {
    if (event.key === "Shift") return;
    const isPlain = !(event.ctrlKey || event.altKey || event.metaKey || event.isComposing);
    const edit = { Enter: breakLine, Tab: mayLeave ? null : shiftLines }[event.key];
    mayLeave = event.key === "Escape";
    if (isPlain && edit?.(field, event.shiftKey)) event.preventDefault();
  });
}

/** Unlike setting the value, this can be undone, and it fires the events that typing does. */
const replaceSelection = (text) => document.execCommand(text ? "insertText" : "delete", false, text);

function lineStart({ value, selectionStart }) {
  return value.slice(0, selectionStart).lastIndexOf("\n") + 1;
}

function breakLine(field) {
  const line = field.value.slice(lineStart(field), field.selectionStart);
  const kept = ENDS_BLOCK.test(line) ? outdented(indentOf(line)) : indentOf(line);
  const indent = kept + (OPENS_BLOCK.test(line) ? INDENT : "");
  return indent !== "" && replaceSelection(`\n${indent}`);
}

/** Indents the selected lines, or with Shift takes them back. False if the key should move the focus instead. */
function shiftLines(field, isBack) {
  const { value, selectionStart, selectionEnd } = field;
  const start = lineStart(field);
  const isSeveral = value.slice(selectionStart, selectionEnd).includes("\n");
  if (!isSeveral && (start === 0 || value.slice(start, selectionEnd).trim())) return false;
  const end = isSeveral ? selectionEnd : start + indentOf(value.slice(start)).length;
  const old = value.slice(start, end);
  // A selection that ends at the start of a line leaves that line alone.
  const shift = (line) => (isBack ? outdented(line) : isSeveral && !line ? line : INDENT + line);
  const shifted = old.split("\n").map(shift).join("\n");
  if (shifted === old) return false;
  field.setSelectionRange(start, end);
  replaceSelection(shifted);
  if (isSeveral) field.setSelectionRange(start, start + shifted.length);
  return true;
}
