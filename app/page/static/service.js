// Calls the service, with the key if one was given.

import { toJson } from "./numbers.js";

const KEY_ITEM = "tapewire key";
const TYPING_PAUSE_MS = 120;

/** A fault to show to the user, as opposed to a bug in the page. */
export class Problem extends Error {}

/** Tells of `unauthenticated` replies. */
export const events = new EventTarget();

// The key lasts as long as the tab. A browser that forbids storage keeps it until a reload.
let key = stored((storage) => storage.getItem(KEY_ITEM)) ?? "";

export const hasKey = () => key !== "";

export function setKey(text) {
  key = text;
  stored((storage) => (text ? storage.setItem(KEY_ITEM, text) : storage.removeItem(KEY_ITEM)));
}

function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

/** `path` is relative to the page, so a proxy may serve both under a prefix. A Blob goes as it is. */
export async function call(method, path, body, options = {}) {
  const usedKey = key;
  // A header holds bytes, and the service compares them with the key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(usedKey));
  const headers = usedKey ? { Authorization: `Bearer ${bytes}` } : {};
  const isJson = body !== undefined && !(body instanceof Blob);
  if (isJson) headers["Content-Type"] = "application/json";
  const request = { method, headers, body: isJson ? toJson(body) : body, cache: "no-store", ...options };
  let reply, answer;
  try {
    reply = await fetch(path, request);
    answer = await reply.json();
  } catch {
    options.signal?.throwIfAborted();
    throw new Problem(reply ? `The reply, of status ${reply.status}, is not JSON.` : "The service does not answer.");
  }
  options.signal?.throwIfAborted();
  if (reply.status === 401) {
    if (usedKey === key) events.dispatchEvent(new Event("unauthenticated"));
    throw new Problem("The service needs a key.");
  }
  if (!reply.ok) throw new Problem(answer.detail ?? `The service answered with status ${reply.status}.`);
  return answer;
}

/**
 * Makes a function that runs `work(signal)` after a pause in typing. Each call aborts the one before it,
 * so a late reply is never shown.
 */
export function latestOnly(work, showProblem) {
  let controller;
  return async () => {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    await new Promise((resume) => setTimeout(resume, TYPING_PAUSE_MS));
    try {
      if (!signal.aborted) await work(signal);
    } catch (error) {
      if (signal.aborted) return;
      showProblem(error.message);
      if (!(error instanceof Problem)) throw error;
    }
  };
}
