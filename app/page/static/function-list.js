// Lists the functions that a formula can call, by subject.

import { byId, html } from "./dom.js";
// The service writes this module from the list that `GET /v1/library` gives, so that it needs no key.
import { FUNCTIONS } from "./functions.js";

export function showFunctions() {
  const item = ({ name, signature, doc }) =>
    html("li", {}, html("code", {}, name), html("span", {}, signature.slice(name.length)), " ", doc);
  for (const title of new Set(FUNCTIONS.map(({ subject }) => subject))) {
    const items = FUNCTIONS.filter(({ subject }) => subject === title).map(item);
    byId("functions").append(html("details", {}, html("summary", {}, title), html("ul", {}, items)));
  }
}
