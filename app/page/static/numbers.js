// Reads and writes numbers and nested lists of them, without losing NaN, infinity or the sign of zero.

const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const MAX_LINE = 100;
const MAX_LISTED_ELEMENTS = 200;
const WORDS = new Map([["nan", NaN], ["inf", Infinity], ["infinity", Infinity], ["∞", Infinity], ["pi", Math.PI], ["π", Math.PI]]);

/** A number, or nested lists in brackets. Throws a SyntaxError that says what is wrong. */
export function parseValue(text) {
  const tokens = text.match(/[[\],]|[^[\],\s]+/g) ?? [];
  // Decimal commas and thousands would each be read as two numbers.
  if (/\d,0\d/.test(text) || (/\d,\d/.test(text) && /\d,\s+[-+−]?\d/.test(text))) {
    throw new SyntaxError("a comma splits numbers: write 1.5 and 1000, and a space after every comma or after none");
  }
  let next = 0;
  function value() {
    const token = tokens[next++];
    if (token !== "[") return parseNumber(token);
    const items = [];
    while (tokens[next] !== "]") {
      items.push(value());
      if (tokens[next] === ",") next++;
      else if (tokens[next] !== "]") throw new SyntaxError("a comma or ] is missing");
    }
    next++;
    if (new Set(items.map((item) => String(shapeOf(item)))).size > 1) throw new SyntaxError("its rows differ in length");
    return items;
  }
  const parsed = value();
  // 1,5 may be one number or two, so neither is guessed.
  if (next < tokens.length) throw new SyntaxError("write one number as 1.5, and several in brackets, as [1, 5]");
  return parsed;
}

export function parseNumber(text) {
  if (text === undefined) throw new SyntaxError("a number is missing");
  const token = text.replaceAll("−", "-");
  const word = token.replace(/^[+-]/, "").toLowerCase();
  if (WORDS.has(word)) return token.startsWith("-") ? -WORDS.get(word) : WORDS.get(word);
  if (!DECIMAL.test(token)) throw new SyntaxError(`“${token}” is not a number`);
  if (!Number.isFinite(Number(token))) throw new SyntaxError(`${token} is beyond float64`);
  const number = Number(token);
  // As in the service, an integer must be a float64's exact value or its shortest spelling.
  if (/^[+-]?\d+$/.test(token) && BigInt(token) !== BigInt(number) && digitsOf(token) !== digitsOf(number.toExponential())) {
    throw new SyntaxError(`float64 cannot hold ${token}: the nearest is ${BigInt(number)}`);
  }
  return number;
}

const digitsOf = (text) => text.replace(/e.*|\D/g, "").replace(/^0+|0+$/g, "");

export const shapeOf = (value) => (Array.isArray(value) ? [value.length, ...shapeOf(value[0])] : []);

export const sizeOf = (shape) => shape.reduce((size, length) => size * length, 1);

export const shapeText = (shape) => `[${shape.join(", ")}]`;

/** A reply's elements in row order, as numbers: it spells those that are not finite as strings. */
export const flatNumbers = (value) => [value].flat(Infinity).map(Number);

/** The service answers complex numbers as `{value, imag}`: their real parts, and their imaginary parts. */
export const isComplex = (answer) => answer.imag !== undefined;

/** The index of the element that comes at `position` in row order. */
const indexAt = (position, shape) =>
  shape.map((length, axis) => Math.floor(position / sizeOf(shape.slice(axis + 1))) % length);

/** The first elements of a tensor, each with a label such as `z[0]`. */
export function elements(name, shape) {
  return Array.from({ length: Math.min(sizeOf(shape), MAX_LISTED_ELEMENTS) }, (_, position) => {
    const index = indexAt(position, shape);
    return { name, position, index, label: shape.length ? name + shapeText(index) : name };
  });
}

/** Few digits, for a label. Zeros never stand in for the last ones: 123456 is not written 123460. */
export const rounded = (number, digits = 5) => {
  const isLong = Math.abs(number) >= 10 ** digits && Math.abs(number) < 1e7;
  const short = isLong ? Math.round(number) : Number(number.toPrecision(digits));
  const size = Math.abs(short);
  return Number.isFinite(short) && size !== 0 && (size >= 1e7 || size < 1e-4) ? short.toExponential() : String(short);
};

/** The shortest spelling that reads back as the same finite number. A whole one beyond 2^53 is marked as a float. */
export function spelled(number) {
  if (Object.is(number, -0)) return "-0.0";
  return Math.abs(number) > Number.MAX_SAFE_INTEGER ? number.toExponential() : String(number);
}

/** In brackets, over several lines if there are many: a terminal drops what is pasted beyond 4,095 bytes of a line. */
export const bracketed = (items) => {
  let length = 0;
  const place = (item, i) => {
    const isBroken = i > 0 && length + item.length > MAX_LINE;
    length = (isBroken ? 0 : length) + item.length + 2;
    return (isBroken ? ",\n    " : i ? ", " : "") + item;
  };
  return `[${items.map(place).join("")}]`;
};

/** JSON in ASCII. A Map stands for an object whose keys came from the user. */
export function toJson(value) {
  if (typeof value === "number") return Number.isFinite(value) ? spelled(value) : `"${value}"`;
  if (typeof value === "boolean") return String(value);
  if (typeof value === "string") return JSON.stringify(value).replace(/[^ -~]/g, (unit) => `\\u${hex(unit, 4)}`);
  if (Array.isArray(value)) return bracketed(value.map(toJson));
  return `{${entriesOf(value).map(([name, item]) => `${toJson(name)}: ${toJson(item)}`).join(", ")}}`;
}

export const entriesOf = (object) => (object instanceof Map ? [...object] : Object.entries(object));

export const hex = (character, width) => character.codePointAt(0).toString(16).padStart(width, "0");

/** In an input's position a string is an id, so a lone NaN or infinity needs wrapping. */
export const asLiteral = (value) => (Array.isArray(value) || Number.isFinite(value) ? value : { value });

export const asLiterals = (values) => new Map([...values].map(([name, value]) => [name, asLiteral(value)]));
