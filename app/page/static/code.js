// Shows the request as code in the chosen language, and copies it.

import { byId, html, showOrHide } from "./dom.js";
import { hasKey } from "./service.js";
import { KEY_VARIABLE, LANGUAGES } from "./snippets.js";

const MAX_SHOWN = 20_000;

let route = null;
let request = null;
let code = "";

export const saveLanguage = () => byId("languages").querySelector(":checked").value;

export function restoreLanguage(name) {
  for (const choice of byId("languages").querySelectorAll("input")) choice.checked ||= choice.value === name;
}

export function showCode(newRoute, newRequest) {
  [route, request] = [newRoute, newRequest];
  if (!request) return;
  const write = LANGUAGES[saveLanguage()];
  code = write(new URL(route, location.href).href, request, hasKey());
  const isCut = code.length > MAX_SHOWN;
  byId("code").textContent = isCut ? `${code.slice(0, MAX_SHOWN)} …` : code;
  byId("copy").textContent = "Copy";
  showOrHide(
    byId("code-note"),
    isCut && "Only its start is shown; Copy takes all of it. ",
    hasKey() && `It reads the key from the environment variable ${KEY_VARIABLE}.`,
  );
}

async function copy() {
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(code);
  } catch {
    // Over plain HTTP, only a page on localhost has the clipboard API.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", code);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    isCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
  }
  byId("copy").textContent = isCopied ? "Copied" : "The browser forbids copying";
}

export function startCode() {
  const choice = (name, i) =>
    html("label", {}, html("input", { type: "radio", name: "language", value: name, checked: i === 0 }), name);
  byId("languages").append(...Object.keys(LANGUAGES).map(choice));
  byId("languages").addEventListener("change", () => showCode(route, request));
  byId("copy").addEventListener("click", copy);
}
