// Writes a request as a program in each language. Users' text only ever stands in string literals, in ASCII.

import { bracketed, entriesOf, hex, spelled, toJson } from "./numbers.js";

export const KEY_VARIABLE = "TAPEWIRE_API_KEY";

/** Each takes the address, the body, and whether to read a key from the environment. */
export const LANGUAGES = { curl, Python: python, R: r, JavaScript: javascript };

/** The body's fields, a line each. */
const fields = (body, indent, write) => Object.entries(body).map(([name, value]) => indent + write(name, value)).join(",\n");

const lines = (...parts) => `${parts.filter((part) => part !== false).join("\n")}\n`;

function curl(url, body, needsKey) {
  // The shell expands nothing in a quoted here-document, and sets no limit to its length.
  return lines(
    `curl -sS '${url.replaceAll("'", "'\\''")}' \\`,
    needsKey && `  -H "Authorization: Bearer $${KEY_VARIABLE}" \\`,
    "  -H 'Content-Type: application/json' \\",
    "  --data-binary @- <<'END'",
    "{",
    fields(body, "  ", (name, value) => `"${name}": ${toJson(value)}`),
    "}",
    "END",
  );
}

function python(url, body, needsKey) {
  return lines(
    "import json",
    needsKey && "import os",
    "from urllib.request import Request, urlopen",
    "",
    "body = {",
    `${fields(body, "    ", (name, value) => `"${name}": ${inPython(value)}`)},`,
    "}",
    'headers = {"Content-Type": "application/json"}',
    needsKey && `headers["Authorization"] = b"Bearer " + os.environ["${KEY_VARIABLE}"].encode()`,
    `url = ${inPython(url)}`,
    "request = Request(url, json.dumps(body).encode(), headers)",
    // No indented block: at the prompt, one runs on until a blank line.
    "answer = json.load(urlopen(request))",
    "print(answer)",
  );
}

function inPython(value) {
  if (typeof value === "string") return quoted(value);
  if (typeof value === "number") return toJson(value);
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return bracketed(value.map(inPython));
  return `{${entriesOf(value).map(([name, item]) => `${quoted(name)}: ${inPython(item)}`).join(", ")}}`;
}

const ESCAPES = { '"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t" };

/** A string literal that Python and R both read. Neither takes JSON's surrogate pairs as one character. */
function quoted(text) {
  const escape = (c) => ESCAPES[c] ?? (c.length > 1 ? `\\U${hex(c, 8)}` : `\\u${hex(c, 4)}`);
  return `"${text.replace(/["\\]|[^ -~]/gu, escape)}"`;
}

function javascript(url, body, needsKey) {
  const hasNegativeZero = [...body.inputs.values()].flat(Infinity).some((number) => Object.is(number, -0));
  const statements = lines(
    hasNegativeZero
      ? `// As text, since JSON.stringify drops the sign of zero.\nconst body = ${inJavaScript(toJson(body).split("\n"))}.join("");`
      : `const body = JSON.stringify({\n${fields(body, "  ", (name, value) => `${name}: ${inJavaScript(value)}`)},\n});`,
    'const headers = { "Content-Type": "application/json" };',
    needsKey && `headers.Authorization = \`Bearer \${process.env.${KEY_VARIABLE}}\`;`,
    `const url = ${toJson(url)};`,
    'const reply = await fetch(url, { method: "POST", headers, body });',
    "const answer = await reply.json();",
    "if (!reply.ok) throw new Error(answer.detail);",
    "return answer;",
  );
  // In a function: at the prompt, a second paste could not declare the names again, and would print the first answer.
  return lines(
    "// A module: for Node, save it as request.mjs.",
    `async function askTapewire() {\n${statements.replace(/^(?=.)/gm, "  ")}}`,
    "console.log(JSON.stringify(await askTapewire()));",
  );
}

function inJavaScript(value) {
  if (typeof value !== "object") return toJson(value);
  if (Array.isArray(value)) return bracketed(value.map(inJavaScript));
  // A plain __proto__ key would set the prototype.
  const key = (name) => (name === "__proto__" ? '["__proto__"]' : toJson(name));
  return `{ ${entriesOf(value).map(([name, item]) => `${key(name)}: ${inJavaScript(item)}`).join(", ")} }`;
}

function r(url, body, needsKey) {
  return lines(
    "library(httr)",
    "library(jsonlite)",
    "",
    "body <- list(",
    fields(body, "  ", (name, value) => `${name} = ${inR(value)}`),
    ")",
    "# jsonlite 1.8 writes 15 digits at most.",
    "exact <- function(x) {",
    `  text <- ifelse(is.finite(x), sprintf("%.17g", x), sprintf('"%s"', x))`,
    '  if (length(x) > 1) text <- sprintf("[%s]", toString(text))',
    '  structure(text, class = "json")',
    "}",
    'body <- rapply(body, exact, "numeric", how = "replace")',
    "json <- toJSON(body, auto_unbox = TRUE, json_verbatim = TRUE)",
    `reply <- POST(${quoted(`${url}?nonfinite=r`)},`,
    needsKey && `  add_headers(Authorization = paste("Bearer", Sys.getenv("${KEY_VARIABLE}"))),`,
    "  content_type_json(), body = json)",
    'answer <- fromJSON(content(reply, "text", encoding = "UTF-8"))',
    "if (http_error(reply)) stop(answer$detail)",
    "print(answer, digits = 17)",
  );
}

function inR(value) {
  if (typeof value === "string") return quoted(value);
  if (typeof value === "boolean") return value ? "TRUE" : "FALSE";
  if (typeof value === "number") return Number.isFinite(value) ? numberInR(value) : String(value).replace("Infinity", "Inf");
  if (Array.isArray(value)) {
    // A vector of one would be unboxed, and so lose its axis.
    const isVector = value.length > 1 && typeof value[0] !== "object";
    // R's console takes lines of 4,095 bytes at most.
    const items = value.map((item, i) => (i === 0 ? "" : isVector && i % 100 ? " " : "\n    ") + inR(item));
    return `${isVector ? "c" : "list"}(${items.join(",")})`;
  }
  const entries = entriesOf(value);
  if (entries.length && entries.every(([name]) => /^\w+$/.test(name))) {
    return `list(${entries.map(([name, item]) => `${quoted(name)} = ${inR(item)}`).join(",\n    ")})`;
  }
  // An argument's name would pass through the locale's encoding, which may lack its letters.
  const names = entries.length ? inR(entries.map(([name]) => name)) : "character()";
  return `setNames(list(${entries.map(([, item]) => inR(item)).join(",\n    ")}), ${names})`;
}

/** R rounds twice as it reads a number. So a spelling that is nearly halfway to the next float gets more digits. */
function numberInR(number) {
  const size = Math.abs(number);
  if (Number.isSafeInteger(size)) return spelled(number);
  const [[short, exponent], [exact, exactExponent]] = [undefined, 24].map((digits) => size.toExponential(digits).split("e"));
  const whole = (digits) => BigInt(digits.replace(".", "").padEnd(25, "0"));
  const error = Math.abs(Number(whole(short) - whole(exact))) / Number(whole(exact));
  const spacing = 2 ** (Math.floor(Math.log2(size)) - 52) / size;
  return exponent === exactExponent && error < 0.48 * spacing ? spelled(number) : number.toPrecision(17);
}
