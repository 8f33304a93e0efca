// One name of the formula: its value, where that comes from, whether it is ticked, and its bounds as an unknown.

import { codesText } from "./data-report.js";
import { button, html, showOrHide } from "./dom.js";
import { asArithmetic, columnNamed, normal } from "./names.js";
import { nearestColumns } from "./near-names.js";
import { parseValue, rounded } from "./numbers.js";
import { setOption } from "./reading-options.js";
import { Problem } from "./service.js";

const SHOWN_NUMBERS = 4;
const SHOWN_SUGGESTIONS = 3;
const SIDES = ["Lower", "Upper"];
const STARTS = new Map([
  // To the service `e` is a name like any other, but whoever types e^x means Euler's number.
  ["e", { text: String(Math.E), origin: "Euler's e", isTicked: false }],
  ["π", { text: String(Math.PI), origin: "constant", isTicked: false }],
]);

/**
 * Owns the row's elements and what the user chose in them. `origin` says where the text in its field came from:
 * `assumed`, `Euler's e`, `constant`, `example`, `left over` (from an example, since replaced by other data) or `typed`.
 * A column of the same name, or a chosen one, takes the field's place.
 */
export class InputRow {
  column = null;
  nearColumns = [];
  #changed;
  #table = null;
  #isShown = false;
  #hasExampleBounds;

  constructor(name, saved, onChange) {
    const start = STARTS.get(normal(name));
    const state = { text: "1", origin: "assumed", isTicked: true, isColumnTicked: false, chosen: null, ...start, ...saved };
    Object.assign(this, { name, origin: state.origin, chosen: state.chosen });
    this.#changed = onChange;
    this.#hasExampleBounds = state.origin === "example";
    const tick = (checked) => html("input", { type: "checkbox", checked });
    [this.typedTick, this.columnTick] = [tick(state.isTicked), tick(state.isColumnTicked)];
    this.field = html("input", {
      value: state.text,
      "aria-label": `Value of ${name}`,
      spellcheck: "false",
      autocomplete: "off",
      autocapitalize: "off",
      input: () => this.type(this.field.value),
    });
    this.boundFields = SIDES.map((side, i) =>
      html("input", {
        value: state.bounds?.[i] ?? "",
        placeholder: side.toLowerCase(),
        "aria-label": `${side} bound of ${name}`,
        autocomplete: "off",
        input: () => {
          this.#hasExampleBounds = false;
          this.#changed();
        },
      }),
    );
    this.boundPair = html("span", { class: "bounds", hidden: true }, this.boundFields);
    this.label = html("label", { title: name });
    this.preview = html("span", { class: "from-csv" });
    this.source = html("span", {});
    this.hint = html("p", { class: "hint", hidden: true });
    this.element = html("div", { class: "input" });
  }

  get isTicked() {
    return (this.column ? this.columnTick : this.typedTick).checked;
  }

  /** What to ask, if something else may have been meant and the user has not said otherwise. */
  get question() {
    if (this.column || this.origin === "typed") return null;
    const { name, nearColumns } = this;
    if (!nearColumns.length) {
      return asArithmetic(name) && `${name} is read as one name. Write ${asArithmetic(name)}, or give it a value below.`;
    }
    const [{ heading, reason }] = nearColumns;
    if (heading !== name) return `No column that was read is named ${name}. Did you mean “${heading}”? Choose below.`;
    return reason ? `The column “${heading}” was skipped. Choose below.` : `Several columns are headed “${heading}”. Choose below.`;
  }

  get isInDoubt() {
    return this.question !== null;
  }

  save() {
    const [isTicked, isColumnTicked] = [this.typedTick.checked, this.columnTick.checked];
    const bounds = this.boundFields.map((field) => field.value);
    return { text: this.field.value, origin: this.origin, isTicked, isColumnTicked, chosen: this.chosen, bounds };
  }

  type(text) {
    if (this.field.value !== text) this.field.value = text;
    this.origin = "typed";
    this.#showSource();
    this.#changed();
  }

  /** Takes the column of this name for the row's value; null goes back to the field. */
  choose(columnName) {
    this.chosen = columnName;
    this.#isShown = false;
    this.#changed();
  }

  /** What was chosen for earlier data, by the user or by an example, says nothing of the new. */
  forgetData() {
    this.chosen = null;
    this.#isShown = false;
    if (this.origin !== "example") return;
    this.origin = "left over";
    if (this.#hasExampleBounds) for (const field of this.boundFields) field.value = "";
  }

  /** Looks for its column in the table, and shows what it found. */
  show(table) {
    this.field.removeAttribute("aria-invalid");
    if (this.#isShown && table === this.#table) return;
    [this.#isShown, this.#table] = [true, table];
    const isHintFocused = this.hint.contains(document.activeElement);
    this.column = columnNamed(this.name, table) ?? table.columns.get(this.chosen) ?? null;
    this.nearColumns = this.column ? [] : nearestColumns(this.name, table);
    if (this.column) {
      const { values } = this.column;
      const start = values.slice(0, SHOWN_NUMBERS).map((number) => rounded(number));
      this.preview.textContent = [...start, ...(values.length > SHOWN_NUMBERS ? ["…"] : [])].join(", ");
    }
    const [tick, value] = this.column ? [this.columnTick, this.preview] : [this.typedTick, this.field];
    // Putting the field back would take the focus from it.
    if (!this.element.contains(value)) {
      this.label.replaceChildren(tick, html("code", {}, this.name));
      this.element.replaceChildren(this.label, value, this.boundPair, this.source, this.hint);
    }
    this.#showSource();
    // The button that had the focus is gone.
    if (isHintFocused) tick.focus();
  }

  /** A tick marks an unknown when `isEstimating`, and otherwise an input to differentiate for. */
  showRole(isEstimating) {
    const label = `${isEstimating ? "Estimate" : "Differentiate for"} ${this.name}`;
    for (const tick of [this.typedTick, this.columnTick]) tick.setAttribute("aria-label", label);
    for (const field of this.boundFields) field.removeAttribute("aria-invalid");
    this.boundPair.hidden = !(isEstimating && this.isTicked);
  }

  /** The lower and the upper bound. One that is left empty is null. */
  bounds() {
    const read = (field, i) => (field.value.trim() ? this.#parsed(field, `${SIDES[i].toLowerCase()} bound`) : null);
    return this.boundFields.map(read);
  }

  value() {
    return this.column?.values ?? this.#parsed(this.field, "value");
  }

  #parsed(field, what) {
    try {
      return parseValue(field.value);
    } catch (error) {
      field.setAttribute("aria-invalid", "true");
      throw new Problem(`The ${what} of ${this.name}: ${error.message}.`);
    }
  }

  #showSource() {
    const kind = this.column ? "column" : this.origin;
    this.source.textContent = kind;
    this.source.className = ["assumed", "left over"].includes(kind) || this.isInDoubt ? "source doubtful" : "source";
    this.hint.classList.toggle("doubtful", this.isInDoubt);
    showOrHide(this.hint, ...(this.column ? this.#columnHint() : this.#suggestions()));
  }

  #columnHint() {
    const { name, heading, levels } = this.column;
    return [
      (heading !== this.name || name !== this.name) && `From the column ${this.#title(this.column)}. `,
      this.name === "π" && "For 3.14159…, write pi. ",
      levels && `Codes: ${codesText(levels)}. `,
      name === this.chosen && button(() => this.choose(null), "Type a value instead"),
    ];
  }

  /** Columns that share a heading are told apart by their names. */
  #title({ name, heading }) {
    const isShared = [...this.#table.columns.values()].some((other) => other.heading === heading && other.name !== name);
    return isShared ? `“${heading}” (${name})` : `“${heading}”`;
  }

  #suggestions() {
    const suggest = ({ name, heading, reason }) => {
      if (name) return button(() => this.choose(name), `Use the column ${this.#title({ name, heading })}`);
      if (reason !== "text") return `The column “${heading}” was skipped. `;
      return [`The column “${heading}” holds text, and was skipped. `, button(() => setOption("text", "codes"), "Read text as codes")];
    };
    const keep = this.isInDoubt && button(() => this.type(this.field.value), "Keep this value");
    return [...this.nearColumns.slice(0, SHOWN_SUGGESTIONS).flatMap(suggest), keep];
  }
}
