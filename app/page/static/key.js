// Asks for the key once the service has refused a request.

import { byId } from "./dom.js";
import { events, hasKey, setKey } from "./service.js";

export const isAskingForKey = () => !byId("key-form").hidden;

export function startKey(onChange) {
  const [form, field, forget] = [byId("key-form"), byId("key"), byId("forget-key")];
  function use(key) {
    setKey(key);
    field.value = "";
    form.hidden = true;
    forget.hidden = !hasKey();
    onChange();
  }
  events.addEventListener("unauthenticated", () => {
    if (isAskingForKey()) return;
    byId("key-note").textContent = hasKey() ? "The service does not know that key." : "It is kept until this tab is closed.";
    setKey("");
    form.hidden = false;
    forget.hidden = true;
    field.focus();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    use(field.value.trim());
    byId("formula").focus();
  });
  forget.addEventListener("click", () => use(""));
  forget.hidden = !hasKey();
}
